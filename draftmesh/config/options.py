"""Every service's settings. `serve` has those of all four, and hands each its share."""

import argparse
import contextlib
import ipaddress
import json
import os
import re
from dataclasses import dataclass, fields
from functools import cached_property

from draftmesh.config.drafters import MAX_BRANCHES, SPELLINGS, Drafter, Drafters
from draftmesh.config.flags import (
    REQUIRED,
    byte_size,
    flag,
    integer,
    one_of,
    seconds,
    seconds_or,
    token_count,
)
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.host import MAX_SOCKET_PATH_BYTES, default_shm_dir
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS
from draftmesh.runtime.parallelism import Parallelism

TARGET_POOL, DRAFT_POOL = "target", "draft"
_VERIFIER, _DRAFTER, _KVCACHE = "127.0.0.1:50052", "127.0.0.1:50053", "127.0.0.1:50054"


def step_rows(given: int | None, on_gpus: bool) -> int:
    """--max-num-batched-tokens, or its default."""
    return given or (2048 if on_gpus else 256)


def target_pools(count: int) -> list[str]:
    """With data-parallel attention, each rank has one."""
    return [f"{TARGET_POOL}{rank or ''}" for rank in range(count)]


def dns_name(address: str) -> tuple[str, int] | None:
    """The name and port in `dns:NAME:PORT`."""
    match = re.fullmatch(r"dns:(?:///)?([^:/]+):(\d+)", address)
    return (match[1], int(match[2])) if match else None


def _address(text: str) -> str:
    match = re.fullmatch(r"unix:.+|(?:dns:(?:///)?)?(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", text, re.A)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError("HOST:PORT or unix:PATH")
    if text.startswith("unix:") and len(os.fsencode(text[5:])) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"a socket's path of at most {MAX_SOCKET_PATH_BYTES} bytes")
    return text


_address.metavar = "ADDRESS"  # type: ignore[attr-defined]


def _network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text, strict=False))
    except ValueError:
        raise ValueError("a network such as 10.0.0.0/8") from None


def _api_key(text: str) -> str:
    if not re.fullmatch(r"[!-+\--~]{1,1024}", text.strip()):
        raise ValueError("printable ASCII with no space or comma")
    return text.strip()


def _origins(text: str) -> str:
    """One origin, or a JSON list of them as vLLM takes it. Gives them with spaces between."""
    with contextlib.suppress(ValueError, TypeError):
        origins = json.loads(text) if text.startswith("[") else text.split()
        if all(re.fullmatch(r"\*|[\w+.-]+://[\w.:\[\]-]+", each, re.A) for each in origins):
            return " ".join(origins)
    raise ValueError("an origin such as https://example.com, or *")


def device_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", text):
        raise ValueError("one of auto, cpu, cuda, cuda:N")
    return text


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ValueError("a number above 0, and 1 at most")


def _drafter(text: str) -> str:
    drafter = Drafter.parse(text)
    if drafter.method == "grpc":
        try:
            _address(drafter.argument)
        except ValueError:
            raise ValueError(SPELLINGS) from None
    return text


@dataclass(frozen=True)
class PoolSize:
    name: str
    size_bytes: int | None  # None for auto

    @staticmethod
    def parse(text: str) -> "PoolSize":
        name, _, size = text.partition("=")
        if not name.isalnum() or not size:
            raise ValueError("NAME=SIZE, such as target=2GiB or target=auto")
        return PoolSize(name, None if size == "auto" else byte_size(size))

    def __str__(self) -> str:
        return f"{self.name}={'auto' if self.size_bytes is None else self.size_bytes}"


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str

    @staticmethod
    def parse(text: str) -> "LoraModule":
        """Also takes vLLM's JSON form."""
        name, _, path = text.partition("=")
        if text.startswith("{"):
            try:
                name, path = (json.loads(text)[key] for key in ("name", "path"))
            except (ValueError, KeyError):
                name = ""
        given = all(isinstance(each, str) and each and each.isprintable() for each in (name, path))
        if not given or not re.fullmatch(r"[^\s={][^\s=]{0,255}", name):
            raise ValueError("NAME=PATH, such as sql=./sql-adapter")
        return LoraModule(name, path)

    def __str__(self) -> str:
        return f"{self.name}={self.path}"


@dataclass(frozen=True, kw_only=True)
class LogFlags:
    log_level: str = flag("warning", "what to log", one_of("debug", "info", "warning", "error"))
    log_format: str = flag("text", "a line of text, or a JSON object", one_of("text", "json"))


@dataclass(frozen=True, kw_only=True)
class ModelFlags(LogFlags):
    model: str = flag(REQUIRED, "a Hugging Face name or a folder", positional=True)
    revision: str | None = flag(None, "the model's branch, tag or commit on the Hub")


TOOL_CALL_PARSERS = (
    *("deepseek_v3", "deepseek_v31", "gemma4", "glm45", "glm47", "granite", "hermes", "kimi_k2"),
    *("llama3_json", "mistral", "openai", "qwen3_coder", "smollm3"),
)


@dataclass(frozen=True, kw_only=True)
class FrontFlags:
    host: str = flag("127.0.0.1", "where the gateway listens")
    port: int = flag(50051, "the gateway's gRPC port", integer(0, 65535))
    http_port: int = flag(8000, "the gateway's HTTP port", integer(0, 65535))
    chat_template: str | None = flag(
        None, "a Jinja file, or its text, in place of the checkpoint's", metavar="TEMPLATE"
    )
    tool_call_parser: str = flag(
        "auto",
        "how the model writes tool calls; auto goes by the chat template",
        one_of("auto", *TOOL_CALL_PARSERS),
    )
    reasoning_parser: str = flag(
        "auto",
        "qwen3 and deepseek_r1 both read <think>; auto does if the chat template has it",
        one_of("auto", "none", "qwen3", "deepseek_r1"),
    )
    trust_control_tokens: bool = flag(False, "let control tokens spelt in messages act as such")
    served_model_name: str | None = flag(None, "the name that clients see (default: MODEL)")
    served_model_alias: tuple[str, ...] = flag(
        (), "another name that requests may give; repeatable", metavar="NAME"
    )
    max_logprobs: int = flag(20, "most alternatives a token; -1 for no limit", integer(-1))
    api_key: tuple[str, ...] = flag(
        (), "clients must send it as a bearer token; repeatable", _api_key, "KEY", secret=True
    )
    share_cache_between_keys: bool = flag(
        False, "all API keys are one tenant, and share cached prompts and what drafts from answers"
    )
    ssl_certfile: str | None = flag(None, "serve TLS with this PEM chain", metavar="FILE")
    ssl_keyfile: str | None = flag(None, "its key (default: in the same file)", metavar="FILE")
    max_num_queued_seqs: int = flag(
        1024, "most answers that wait for a verifier; more are refused", integer(0)
    )
    client_timeout: float = flag(60, "how long a client may take to send, or to read", seconds)
    allowed_origins: tuple[str, ...] = flag(
        (), "web pages from here may call the HTTP API (CORS); repeatable", _origins, "ORIGIN"
    )
    strict_fields: bool = flag(False, "refuse a request that has unknown fields")
    responses_store_bytes: int = flag(
        128 << 20, "memory for the stored responses of /v1/responses", byte_size, "SIZE"
    )


@dataclass(frozen=True, kw_only=True)
class RelayFlags:
    enable_prefix_caching: bool = flag(True, "reuse blocks between requests")
    min_prefill_tokens: int = flag(
        64, "a prompt with fewer uncached tokens skips the prefill nodes", integer(1)
    )
    heartbeat_timeout: float = flag(5, "silence after which a worker counts as lost", seconds)
    failover_timeout: float = flag(
        120, "how long an answer whose verifier was lost waits for another", seconds
    )


@dataclass(frozen=True, kw_only=True)
class ComputeFlags(ModelFlags):
    device: str = flag(
        "auto", "cpu, cuda or cuda:N; auto is cuda if there is a GPU for it", device_name
    )
    enforce_eager: bool = flag(False, "use no CUDA graphs")
    exact: bool = flag(
        False, "the same tokens whatever the batch and the drafts, on a GPU too, at some cost"
    )
    dtype: str = flag(
        "auto",
        "of weights and cache; auto is float32 for a float32 checkpoint, else bfloat16",
        one_of("auto", "bfloat16", "float32"),
    )
    kv_cache_dtype: str = flag("auto", "auto is --dtype; fp8 is e4m3", one_of("auto", "fp8"))
    quantization: str = flag(
        "none",
        "rounds the target's float weights on load",
        one_of("none", "int8", "int4"),
    )
    mla_prefill: str = flag(
        "auto",
        "auto expands long chunks, unless the cache is fp8; absorbed is exact at any chunk size",
        one_of("auto", "expanded", "absorbed"),
    )
    kernels: str = flag(
        "auto",
        "the back end; auto is the best that the device has",
        one_of(
            "auto",
            "amx",
            "avx512_bf16",
            "avx512_vnni",
            "avx512",
            "avx2",
            "neon_dot",
            "portable",
            "cuda",
            "reference",
        ),
    )
    threads: int | None = flag(
        None, "threads a worker (default: the cores that it may use)", integer(1, 1024, auto=True)
    )
    block_size: int = flag(16, "tokens a block", integer(1, 4096))
    max_model_len: int | None = flag(
        None,
        "prompt and answer together, in tokens (default: what the model and the cache allow)",
        token_count,
    )

    @property
    def cache_dtype(self) -> str:
        return self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype


@dataclass(frozen=True, kw_only=True)
class StepFlags:
    lora_modules: tuple[LoraModule, ...] = flag(
        (),
        "a PEFT adapter's folder or Hub name, for requests whose model is NAME; repeatable",
        LoraModule.parse,
        "NAME=PATH",
    )
    max_num_seqs: int = flag(64, "most running sequences", integer(1))
    max_num_batched_tokens: int | None = flag(
        None, "most tokens a step, so the prefill chunk (default: 256; on a GPU, 2048)", integer(1)
    )
    draft_tokens: int | None = flag(
        None,
        "most draft tokens a step (default: auto, as many as pay at the measured cost)",
        integer(0, MAX_DRAFT_TOKENS, auto=True),
    )
    draft_branches: int | None = flag(
        None,
        "most children that a model or a head gives a node (default: 1 for fixed --draft-tokens)",
        integer(1, MAX_BRANCHES, auto=True),
    )
    overlap_rounds: bool = flag(False, "verify half of the batch while the other is drafted for")
    tensor_parallel_size: int = flag(1, "ranks a verifier", integer(1, 64))
    data_parallel_attention: bool = flag(
        False, "each rank attends for sequences of its own, and has their cache"
    )
    nnodes: int = flag(1, "hosts that share a verifier's ranks equally", integer(1, 64))
    node_rank: int = flag(0, "which of them this is; 0 takes the requests", integer(0, 63))
    master_addr: str = flag("127.0.0.1", "node 0's name or address", metavar="HOST")
    master_port: int = flag(29501, "where node 0 waits for the others", integer(1, 65535))
    draft_timeout: float | str = flag(
        "auto",
        "how long a step waits for drafts: auto (a step's time), none (for ever), or 50ms",
        seconds_or("auto", "none"),
        "TIME",
    )
    stall_timeout: float = flag(
        60, "a verifier with work and no progress for this long is unhealthy", seconds
    )
    logprobs_mode: str = flag(
        "raw_logprobs", "what `logprobs` reports", one_of("raw_logprobs", "raw_logits")
    )

    @property
    def parallelism(self) -> Parallelism:
        ranks = self.tensor_parallel_size
        if ranks % self.nnodes:
            raise DraftmeshError(
                f"{self.nnodes} nodes cannot share {ranks} ranks equally; --tensor-parallel-size "
                "counts the ranks of all nodes, so make it a multiple of --nnodes"
            )
        if self.node_rank >= self.nnodes:
            raise DraftmeshError(f"--node-rank must be below --nnodes, which is {self.nnodes}")
        return Parallelism(ranks, self.data_parallel_attention and ranks > 1, self.nnodes)


@dataclass(frozen=True, kw_only=True)
class DrafterFlag:
    """`--drafter`. The verifier runs heads, lookups and `self`, and the drafter the rest."""

    drafter: tuple[str, ...] = flag(
        (),
        f"{SPELLINGS}; repeatable (default: the best mix that needs no second download)",
        _drafter,
        "SPEC",
    )

    def __post_init__(self) -> None:
        _ = self.drafters  # refuses those that cannot go together

    @cached_property
    def drafters(self) -> Drafters:
        return Drafters(self.drafter)


@dataclass(frozen=True, kw_only=True)
class DraftFlags(DrafterFlag):
    draft_quantization: str = flag(
        "auto",
        "of a draft model's float weights; auto is int8, unless the target drafts for itself",
        one_of("auto", "int8", "int4", "none"),
    )
    draft_ahead: bool = flag(
        False, "the draft model has cores or a device of its own, and drafts during the verify"
    )
    ngram_max_match: int = flag(4, "longest n-gram to match, in tokens", integer(1, 16))
    ngram_prefer: str = flag("newest", "which match comes first", one_of("newest", "oldest"))
    ngram_keep: str = flag("all", "continuations kept for an n-gram", one_of("all", "one"))
    ngram_pool: str = flag(
        "private", "whether requests draft from each other's text", one_of("private", "shared")
    )
    ngram_max_entries: int = flag(500_000, "most n-grams held, all requests together", integer(1))

    @property
    def tunes_ngram(self) -> bool:
        names = [each.name for each in fields(self) if each.name.startswith("ngram_")]
        return any(getattr(self, name) != getattr(DraftFlags(), name) for name in names)


@dataclass(frozen=True, kw_only=True)
class PoolFlags:
    gpu_memory_utilization: float = flag(
        0.9, "how full each GPU is once pools of size auto are allocated", _share, "SHARE"
    )
    shm_dir: str = flag(default_shm_dir(), "where the pools' files go", metavar="DIR")
    kv_transport: str = flag(
        "auto",
        "how blocks come from a prefill node; auto maps its pool if it can",
        one_of("auto", "ipc", "grpc"),
    )
    kv_transfer_timeout: float = flag(
        20, "how long a prompt's blocks may take to come from a prefill node or a disk", seconds
    )
    kv_disk_dir: str | None = flag(
        None, "keep blocks here, past their eviction and past a restart", metavar="DIR"
    )
    kv_disk_bytes: int = flag(16 << 30, "the most to keep in --kv-disk-dir", byte_size, "SIZE")
    kv_host_bytes: int = flag(
        4 << 30, "host memory between pools on GPUs and --kv-disk-dir", byte_size, "SIZE"
    )


@dataclass(frozen=True, kw_only=True)
class PeerFlags:
    mesh_tls_dir: str | None = flag(
        None, "has tls.crt, tls.key and ca.crt for mutual TLS between services", metavar="DIR"
    )
    drain_timeout: float = flag(25, "how long running answers have after SIGTERM", seconds)


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(PeerFlags, LogFlags):
    # Set by `serve`: the folder to remove when standard input closes.
    run_dir: str | None = flag(None, argparse.SUPPRESS)
    admin_address: str | None = flag(
        None, "serve /metrics, /health and /live here, with no key and no TLS", _address
    )


@dataclass(frozen=True, kw_only=True)
class InnerOptions(ServiceOptions):
    listen: str = flag(REQUIRED, "HOST:PORT or unix:PATH", _address)


@dataclass(frozen=True, kw_only=True)
class GatewayOptions(ServiceOptions, RelayFlags, FrontFlags, ModelFlags):
    verifier_address: tuple[str, ...] = flag(
        (_VERIFIER,),
        "a decoding verifier, or dns:NAME:PORT for all of a name; repeatable",
        _address,
    )
    prefill_address: tuple[str, ...] = flag((), "the same for prefill nodes", _address)
    drafter_address: tuple[str, ...] = flag((), "the same for drafters", _address)


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(InnerOptions, ComputeFlags):
    kvcache_address: str = flag(_KVCACHE, "this host's KV-cache service", _address)


@dataclass(frozen=True, kw_only=True)
class VerifierOptions(DrafterFlag, StepFlags, WorkerOptions):
    listen: str = flag(_VERIFIER, "HOST:PORT or unix:PATH", _address)


@dataclass(frozen=True, kw_only=True)
class DrafterOptions(DraftFlags, WorkerOptions):
    listen: str = flag(_DRAFTER, "HOST:PORT or unix:PATH", _address)


@dataclass(frozen=True, kw_only=True)
class KVCacheOptions(InnerOptions, PoolFlags):
    listen: str = flag(_KVCACHE, "HOST:PORT or unix:PATH", _address)
    device: str = flag(
        "auto",
        "where pools are expected, so that a lack of shared memory or of a GPU shows at start",
        one_of("auto", "cpu", "cuda"),
    )
    advertise_address: str | None = flag(
        None, "where other hosts reach this service (default: --listen)", _address
    )
    # Set by `serve` on a node after the first, for node 0.
    also_listen: str | None = flag(None, argparse.SUPPRESS, _address)
    pull_from: tuple[str, ...] = flag(
        (), "a network of prefill nodes; repeatable (default: the private ones)", _network, "CIDR"
    )
    pool: tuple[PoolSize, ...] = flag(
        (),
        f"a pool to allocate: {TARGET_POOL} for a verifier, {DRAFT_POOL} for a draft model; "
        "on a GPU, SIZE can be auto",
        PoolSize.parse,
        "NAME=SIZE",
    )


@dataclass(frozen=True, kw_only=True)
class ServeOptions(
    PeerFlags, PoolFlags, DraftFlags, StepFlags, ComputeFlags, RelayFlags, FrontFlags
):
    verifiers: int = flag(1, "decoding verifiers", integer(1, 64))
    draft_device: str | None = flag(None, "the draft model's (default: --device)", device_name)
    prefill: int = flag(0, "prefill-only verifiers; above 0 is disaggregated", integer(0, 64))
    kv_cache_memory_bytes: int | None = flag(
        None,
        "for each verifier, with its share of the draft pool (default: half of what is free)",
        byte_size,
        "SIZE",
    )
