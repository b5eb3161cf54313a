"""Says whether `serve` would take a model and what it would need, with no weights read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from draftmesh.config.compute import ComputeFlags
from draftmesh.config.drafters import LOOKUPS, SIBLING, Drafters
from draftmesh.config.flags import flag, narrow
from draftmesh.config.options import LogFlags, ServeOptions
from draftmesh.config.values import between
from draftmesh.drafting.auto import best_drafter
from draftmesh.drafting.defaults import can_add_model, default_drafters
from draftmesh.errors import one_line
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.bare_config import BareConfig, ConfigFiles, bare_config_path
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint, open_checkpoint
from draftmesh.model.checkpoint.vocabulary import tokenizer_text
from draftmesh.model.spec import ModelConfig
from draftmesh.model.vision import find_vision
from draftmesh.runtime import host
from draftmesh.runtime.host import format_bytes
from draftmesh.tools.launcher.memory import Footprint, total_bytes
from draftmesh.tools.launcher.pooling_plan import PoolingPlan

_AMPLE_BYTES = 1 << 60


@dataclass(frozen=True, kw_only=True)
class InspectOptions(LogFlags, ComputeFlags):
    tensor_parallel_size: Annotated[int, between(1, 64)] = flag(1, "ranks a verifier")


def run(options: InspectOptions) -> None:
    path = bare_config_path(options.model)
    bare = ConfigFiles(options.model, path) if path else None
    target, served = open_checkpoint(options, bare), narrow(options, ServeOptions)
    target.require_context(options.max_model_len)
    if not bare:
        target.require_known_tensors()
        tokenizer_text(target)  # raises if it has none that can be read
    if isinstance(target, PoolingCheckpoint):
        facts = list(_pooling_facts(served, target))
    else:
        facts = list(_facts(served, BareConfig(bare) if bare else target))
    verdict = "can be served, going by its config alone" if bare else "can be served"
    print(one_line(f"{options.model} {verdict}"))
    for label, text in facts:
        print(f"  {label:<8} {one_line(text)}")


def _pooling_facts(options: ServeOptions, target: PoolingCheckpoint) -> Iterator[tuple[str, str]]:
    yield "model", f"{target.kind}, for texts of {target.context(options.max_model_len)} tokens"
    stored = target.config.weight_bytes(options.dtype, options.quantization)
    yield "weights", f"about {format_bytes(stored)}"
    if not isinstance(target.files, ConfigFiles):
        plan = PoolingPlan(replace(options, device="cpu"), target)
        needed = plan.weight_bytes + plan.process_bytes
        yield "memory", f"{format_bytes(needed)}; {_room_for(needed)}"


def _room_for(needed: int) -> str:
    free = host.free_memory_bytes()
    return f"this host has {'only ' * (free < needed)}{format_bytes(free)} free"


def _facts(options: ServeOptions, target: Checkpoint) -> Iterator[tuple[str, str]]:
    config, free = target.config, host.free_memory_bytes()
    best = best_drafter(target)
    if best and best.method == SIBLING and not can_add_model(options, config):
        best = None
    # Only the model's own head counts as memory: `serve` starts without any other.
    own = best and not best.drafter.argument
    head = find_head(Drafters(["mtp"]), target) if own else None
    lookups = LOOKUPS if best else default_drafters(options, config, False, free)
    options = replace(options, drafter=lookups)
    head_config = head.config if head else None
    sharding.require_dividing(options.parallelism, target.name, config, head_config)
    context = options.max_model_len or config.max_length
    yield "model", f"{len(config.layers)} layers, and a context of {config.max_length} tokens"
    stored = format_bytes(config.weight_bytes(options.dtype, options.quantization))
    yield "weights", f"about {stored}, as {_held_as(options, config)}"

    on_cpu = replace(options, device="cpu", max_num_seqs=1)
    # A GGUF file's encoder is another file, which would be downloaded.
    has_encoder = not isinstance(target.files, GgufFiles)
    vision = find_vision(target, options, options.max_model_len, False) if has_encoder else None
    held = Footprint(on_cpu, target, None, head_config, vision=vision.spec if vision else None)
    # With no shared memory to spare, a pool has the least size at which `serve` starts.
    least, whole = (total_bytes(on_cpu, held.pools(_AMPLE_BYTES, n)) for n in (0, _AMPLE_BYTES))
    yield "cache", f"{format_bytes(whole)} for a sequence of {context} tokens"
    fixed = held.weight_bytes + held.process_bytes
    needs = f"{format_bytes(fixed + least)} to start, {format_bytes(fixed + whole)} with that cache"
    yield "memory", f"{needs}; {_room_for(fixed + least)}"
    yield "drafter", ", ".join([f"{best.drafter} ({best.why})", *lookups] if best else lookups)


def _held_as(options: ServeOptions, config: ModelConfig) -> str:
    bits = 8 * config.bytes_per_weight(options.dtype, options.quantization)
    if config.storage:
        return f"{config.storage.method} ({bits:.1f} bits each)"
    rounded = options.quantization != "none"
    return options.quantization if rounded else config.resolve_dtype(options.dtype)
