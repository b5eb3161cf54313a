"""How ranks share a model, and what each one's slice of a block holds. Needs no torch."""

from dataclasses import replace

from draftmesh.errors import DraftmeshError
from draftmesh.kv.groups import Groups
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.spec import DTYPE_BYTES, ExpertsSpec, ModelConfig
from draftmesh.runtime.parallelism import Parallelism

_ALIGNMENT = 256  # of a slice's regions, in bytes, for a GPU's wide loads
_MOST_RANKS = 64


def divides(parallelism: Parallelism, config: ModelConfig) -> bool:
    parts = parallelism.slices
    experts = (layer.mlp for layer in config.layers if isinstance(layer.mlp, ExpertsSpec))
    heads = [(cache.heads, cache.kv_heads) for cache in config.cache_groups()]
    heads += [(state.value_heads, state.key_heads) for state in config.state_groups()]
    return all(each.count % parallelism.ranks == 0 for each in experts) and all(
        own % parts == 0 and (shared % parts == 0 or parts % shared == 0) for own, shared in heads
    )


def require_dividing(
    parallelism: Parallelism, model: str, config: ModelConfig, head: HeadConfig | None
) -> None:
    configs = [config, *([head.block] if head else [])]
    if not all(divides(parallelism, each) for each in configs):
        sizes = range(1, _MOST_RANKS + 1)
        fitting = [
            n for n in sizes if all(divides(replace(parallelism, ranks=n), c) for c in configs)
        ]
        raise DraftmeshError(
            f"{parallelism.ranks} ranks cannot share the heads and experts of {model} evenly; "
            f"set --tensor-parallel-size to one of {', '.join(map(str, fitting))}"
        )


def regions(
    parallelism: Parallelism,
    config: ModelConfig,
    head: HeadConfig | None,
    cache_dtype: str,
    block_size: int,
) -> list[slice]:
    """A slice's bytes: the model's cache; then a head's, and the state of the last token."""
    values = {
        group: layers * group.of_rank(parallelism.slices).values_per_token
        for group, layers in config.cache_groups().items()
    }
    side_by_side = sum(count for group, count in values.items() if not group.window)
    widest = max(side_by_side, *values.values())  # a windowed group has blocks to itself
    sizes = [widest * DTYPE_BYTES[config.resolve_dtype(cache_dtype)] * block_size]
    if head and not head.assistant:  # that one reads the model's
        sizes.append(head.block.kv_bytes_per_token(cache_dtype, parallelism.slices) * block_size)
        sizes.append(4 * head.block.hidden_size)
    regions = [slice(0, 0)]
    for size in sizes:
        regions.append(slice(start := _aligned(regions[-1].stop), start + size))
    return regions[1:]


def block_bytes(parallelism: Parallelism, regions: list[slice]) -> int:
    return _aligned(regions[-1].stop) * parallelism.slices


def groups(
    parallelism: Parallelism, config: ModelConfig, block_bytes: int, block_size: int, chunk: int
) -> Groups:
    """`chunk` is the most tokens of one sequence that a step computes."""
    windows = tuple(group.window for group in config.cache_groups() if group.window)
    state_bytes = config.state_bytes(parallelism.slices) * parallelism.slices
    return Groups(block_size, windows, -(-state_bytes // block_bytes), chunk)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
