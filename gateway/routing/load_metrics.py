"""Each model's load under vLLM's names, which the Gateway API inference extension reads.

A gateway counts its own answers, so the sum over all gateways is the mesh's.
"""

import time
from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, generate_latest

from draftmesh.runtime.telemetry import metrics
from gateway.routing import Relay

_ALONE = CollectorRegistry()  # has these metrics and no others


def _cache_usage(relay: Relay) -> float:
    blocks = [(link.peer_hello.cache_blocks, link.cache_usage) for link in relay.verifiers]
    return sum(count * usage for count, usage in blocks) / (sum(n for n, _ in blocks) or 1)


def _cache_config(relay: Relay) -> tuple[object, ...]:
    hellos = [link.peer_hello for link in relay.verifiers]
    return max((h.block_size for h in hellos), default=0), sum(h.cache_blocks for h in hellos)


def _adapters(relay: Relay) -> tuple[object, ...]:
    """All are in memory, and any number share a batch, so none ever waits."""
    names = relay.adapters()
    return len(names) + 1, ",".join(names), ""


def watch_load(relays: Mapping[str, Relay]) -> None:
    """`relays` is by the model's name. The extension reads the first series unless told a label."""

    def watch(
        name: str,
        help: str,
        value: Callable[[Relay], float],
        labels: str = "",
        describe: Callable[[Relay], tuple[object, ...]] = lambda _: (),
    ) -> None:
        def read() -> dict[tuple[str, ...], float]:
            return {(model, *map(str, describe(r))): value(r) for model, r in relays.items()}

        _ALONE.register(metrics.watch(f"vllm:{name}", help, ["model_name", *labels.split()], read))

    watch("num_requests_waiting", "Answers that wait for a verifier.", lambda r: r.waiting)
    watch("num_requests_running", "Answers in a batch.", lambda r: max(0, r.load - r.waiting))
    watch("kv_cache_usage_perc", "The share of the verifiers' blocks that are held.", _cache_usage)
    labels = "block_size num_gpu_blocks"
    watch("cache_config_info", "Of their pools together.", lambda _: 1, labels, _cache_config)
    labels, started = "max_lora running_lora_adapters waiting_lora_adapters", time.time()
    watch("lora_requests_info", "The loaded adapters.", lambda _: started, labels, _adapters)


def load_page() -> bytes:
    return generate_latest(_ALONE)
