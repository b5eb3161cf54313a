"""Shares the host's memory between weights and pools."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from draftmesh.config.options import DRAFT_POOL, PoolSize, ServeOptions, step_rows, target_pools
from draftmesh.errors import DraftmeshError
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.spec import DTYPE_BYTES, ModelConfig
from draftmesh.model.vision.spec import VisionSpec
from draftmesh.runtime.host import format_bytes
from draftmesh.runtime.parallelism import Parallelism
from draftmesh.tools.launcher.device_map import map_devices

PROCESS_BYTES = 384 << 20  # Python, torch and activations: for each verifier, and for the rest
_LEAST_DEFAULT_TOKENS = 2048  # an automatically sized pool holds at least this many
_PLENTY = 1 << 62  # bytes


@dataclass(frozen=True)
class Footprint:
    """What one model's services hold."""

    options: ServeOptions
    target: Checkpoint
    draft: Checkpoint | None
    head: HeadConfig | None = None
    adapter_weights: int = 0
    sibling_bytes: int = 0
    vision: VisionSpec | None = None

    @property
    def weight_bytes(self) -> int:
        """In host memory."""
        options, config = self.options, self.target.config
        parallelism, device_map = options.parallelism, map_devices(options)
        adapters = self.adapter_weights * DTYPE_BYTES[config.resolve_dtype(options.dtype)]
        each = _verifier_weight_bytes(options, config, self.head) + parallelism.ranks * adapters
        each += parallelism.pools * config.state_bytes()  # further ones come out of the spare
        if self.vision:
            rounding = options.quantization.replace("int4", "int8")
            each += round(self.vision.weights * config.bytes_per_weight(options.dtype, rounding))
        copies = options.verifiers * ("self" in options.drafters)  # a prefill node loads none
        on_verifiers = len(device_map.verifiers) * each
        on_verifiers += copies * config.weight_bytes(options.dtype, "int4")
        on_verifiers += options.verifiers * self.sibling_bytes
        weights = 0 if device_map.on_gpus else on_verifiers // parallelism.nodes
        if self.draft and device_map.draft == "cpu":
            weights += self.draft.config.weight_bytes(options.dtype)
        return weights

    @property
    def host_tier_bytes(self) -> int:
        """Only pools on GPUs have that tier, and only before a disk."""
        options = self.options
        return options.kv_host_bytes if options.kv_disk_dir and map_devices(options).on_gpus else 0

    @property
    def process_bytes(self) -> int:
        ranks = (
            self.options.verifiers + self.options.prefill
        ) * self.options.parallelism.local.ranks
        return (ranks + 1) * PROCESS_BYTES + self.host_tier_bytes

    def pools(self, free_memory: int, free_shm: int) -> tuple[PoolSize, ...]:
        held = self.head, self.adapter_weights, self.sibling_bytes, self.vision
        return plan_pools(self.options, self.target, self.draft, free_memory, free_shm, *held)


class Held(Protocol):
    """A Footprint, or that of a model with no pools."""

    @property
    def options(self) -> ServeOptions: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def process_bytes(self) -> int: ...

    def pools(self, free_memory: int, free_shm: int) -> tuple[PoolSize, ...]: ...


def share_memory(
    models: Sequence[Held], free_memory: int, free_shm: int
) -> list[tuple[PoolSize, ...]]:
    """Each model gets the least that it needs. Those whose pools can grow share the rest evenly."""
    if len(models) == 1:
        return [models[0].pools(free_memory, free_shm)]
    _require_own_gpus([each.options for each in models])
    least, most = (
        [total_bytes(each.options, each.pools(_PLENTY, shm)) for each in models]
        for shm in (0, _PLENTY)
    )
    needs = [m.weight_bytes + m.process_bytes + n for m, n in zip(models, least, strict=True)]
    if sum(needs) > free_memory:
        listed = ", ".join(
            f"{each.options.served_names[0]} {format_bytes(need)}"
            for each, need in zip(models, needs, strict=True)
        )
        raise DraftmeshError(
            f"too little memory: the models need {format_bytes(sum(needs))} ({listed}), but "
            f"{format_bytes(free_memory)} is free; serve fewer or smaller ones, or lower "
            "--kv-cache-memory-bytes or --max-model-len"
        )
    growing = sum(map(operator.lt, least, most)) or 1
    memory, shm = (free_memory - sum(needs)) // growing, (free_shm - sum(least)) // growing
    return [
        each.pools(need + memory, pools + max(0, shm))
        for each, need, pools in zip(models, needs, least, strict=True)
    ]


def _require_own_gpus(models: Sequence[ServeOptions]) -> None:
    """A pool of no given size takes all that its GPU has left."""
    for model, other in itertools.permutations(models, 2):
        shared = map_devices(model).gpus & map_devices(other).gpus
        if shared and model.kv_cache_memory_bytes is None:
            raise DraftmeshError(
                f"{model.served_names[0]} and {other.served_names[0]} would compete for the memory "
                f"of {min(shared)}; give each its share with --kv-cache-memory-bytes, or its own "
                "`device` in --config"
            )


def plan_pools(
    options: ServeOptions,
    target: Checkpoint,
    draft: Checkpoint | None,
    free_memory: int,
    free_shm: int,
    head: HeadConfig | None = None,
    adapter_weights: int = 0,
    sibling_bytes: int = 0,
    vision: VisionSpec | None = None,
) -> tuple[PoolSize, ...]:
    """One verifier's pools, and a draft pool for as many tokens as all decoders hold."""
    parallelism, device_map = options.parallelism, map_devices(options)
    held = Footprint(options, target, draft, head, adapter_weights, sibling_bytes, vision)
    weights, processes = held.weight_bytes, held.process_bytes
    spare = free_memory - weights - processes
    if held.host_tier_bytes and spare < 0:
        raise DraftmeshError(
            f"too little memory: the host tier needs {format_bytes(held.host_tier_bytes)} and the "
            f"rest {format_bytes(weights + processes - held.host_tier_bytes)}, but "
            f"{format_bytes(free_memory)} is free; lower --kv-host-bytes"
        )
    for_updates = weights if options.admin_key else 0  # new weights load beside the old
    default_bytes = min((spare - for_updates) // 2, free_shm * 9 // 10)  # of all host pools

    def bytes_of(parallelism: Parallelism, config: ModelConfig, head: HeadConfig | None) -> int:
        return sharding.block_bytes(
            parallelism,
            sharding.regions(parallelism, config, head, options.cache_dtype, options.block_size),
        )

    whole = bytes_of(parallelism, target.config, head)
    block_bytes = dict.fromkeys(target_pools(parallelism.local.pools), whole // parallelism.parts)
    if draft:
        block_bytes[DRAFT_POOL] = parallelism.pools * bytes_of(Parallelism(), draft.config, None)
    both = sum(block_bytes.values())

    def pools_of(blocks: int) -> tuple[PoolSize, ...]:
        return tuple(
            PoolSize(name, blocks * size * (options.verifiers if name == DRAFT_POOL else 1))
            for name, size in block_bytes.items()
        )

    chunk = step_rows(options.max_num_batched_tokens, device_map.on_gpus)
    chunk = max(chunk, vision.indivisible_tokens if vision else 0)
    groups = sharding.groups(parallelism, target.config, whole, options.block_size, chunk)
    blocks_for = groups.blocks_needed

    context = options.max_model_len or target.config.max_length
    if options.kv_cache_memory_bytes is None and device_map.on_gpus:
        if device_map.shared:
            raise DraftmeshError(
                "two verifiers, or a draft model and a later verifier, would compete for one "
                "GPU's memory; give each its share with --kv-cache-memory-bytes"
            )
        pools = [PoolSize(name, None) for name in block_bytes]
        if draft and device_map.draft == "cpu":  # a GPU target pool's size is not known yet
            blocks = default_bytes // block_bytes[DRAFT_POOL]
            pools[-1] = PoolSize(DRAFT_POOL, max(1, blocks) * block_bytes[DRAFT_POOL])
        return tuple(pools)
    if options.kv_cache_memory_bytes is None:
        least = blocks_for(options.max_model_len or min(context, _LEAST_DEFAULT_TOKENS))
        most = options.max_num_seqs * blocks_for(context)
        blocks = max(least, min(most, default_bytes // total_bytes(options, pools_of(1))))
    else:
        least = blocks_for(options.max_model_len or 2)
        blocks = options.kv_cache_memory_bytes // both
        if blocks < least:
            raise DraftmeshError(
                f"too little memory for the KV cache: {groups.longest(least)} tokens need "
                f"{format_bytes(least * both)}; raise --kv-cache-memory-bytes"
                + (", or lower --max-model-len" if options.max_model_len else "")
            )
    if (total := total_bytes(options, pools_of(blocks))) > spare:
        raise DraftmeshError(
            f"too little memory: the weights need {format_bytes(weights)}, the KV cache "
            f"{format_bytes(total)} and the services {format_bytes(processes)}, but "
            f"{format_bytes(free_memory)} is free; use a smaller model, or lower "
            "--kv-cache-memory-bytes or --max-model-len"
            + (", or drop the image encoder with --max-image-tokens 0" if vision else "")
        )
    return pools_of(blocks)


def total_bytes(options: ServeOptions, pools: tuple[PoolSize, ...]) -> int:
    """Of the pools that are in host memory."""
    device_map = map_devices(options)
    copies = {DRAFT_POOL: device_map.draft == "cpu"}
    of_target = 0 if device_map.on_gpus else len(device_map.verifiers)
    return sum((pool.size_bytes or 0) * copies.get(pool.name, of_target) for pool in pools)


def _verifier_weight_bytes(
    options: ServeOptions, config: ModelConfig, head: HeadConfig | None
) -> int:
    attention = sum(each.weights for each in config.attentions().values())
    count = (options.parallelism.pools - 1) * attention
    count += head.weights(config) if head else 0
    held = (options.dtype, options.quantization)
    return config.weight_bytes(*held) + round(count * config.bytes_per_weight(*held))
