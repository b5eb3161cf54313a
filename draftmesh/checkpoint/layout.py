"""How ranks share a model, and what each one's slice of a block holds. Needs no torch."""

from dataclasses import dataclass, replace

from draftmesh.checkpoint.config import ModelConfig
from draftmesh.checkpoint.heads import HeadConfig
from draftmesh.errors import DraftmeshError

_ALIGNMENT = 256  # of a slice's regions, in bytes, for a GPU's wide loads
_MOST_RANKS = 64


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    data_parallel: bool = False  # each rank attends with all heads, for sequences of its own

    @property
    def slices(self) -> int:
        """Of a block, and so of a layer's heads."""
        return 1 if self.data_parallel else self.ranks

    @property
    def pools(self) -> int:
        return self.ranks // self.slices

    def __str__(self) -> str:
        flag = " --data-parallel-attention" * self.data_parallel
        return f"--tensor-parallel-size {self.ranks}{flag}"

    def divides(self, config: ModelConfig) -> bool:
        parts = self.slices
        return (
            config.heads % parts == 0
            and (config.kv_heads % parts == 0 or parts % config.kv_heads == 0)
            and (not config.experts or config.experts.count % self.ranks == 0)
        )

    def require_dividing(self, model: str, config: ModelConfig, head: HeadConfig | None) -> None:
        configs = [config, *([head.block] if head else [])]
        if not all(map(self.divides, configs)):
            sizes = range(1, _MOST_RANKS + 1)
            fitting = [n for n in sizes if all(map(replace(self, ranks=n).divides, configs))]
            raise DraftmeshError(
                f"{self.ranks} ranks cannot share the heads and experts of {model} evenly; "
                f"set --tensor-parallel-size to one of {', '.join(map(str, fitting))}"
            )

    def of_rank(self, config: ModelConfig) -> ModelConfig:
        """With one rank's heads. Ranks that outnumber the kv heads each have a copy of one."""
        kv_heads = max(1, config.kv_heads // self.slices)
        return replace(config, heads=config.heads // self.slices, kv_heads=kv_heads)

    def regions(
        self, config: ModelConfig, head: HeadConfig | None, cache_dtype: str, block_size: int
    ) -> list[slice]:
        """A slice's bytes: the model's cache; then a head's, and the state of the last token."""
        sizes = [self.of_rank(config).kv_bytes_per_token(cache_dtype) * block_size]
        if head:
            sizes.append(self.of_rank(head.block).kv_bytes_per_token(cache_dtype) * block_size)
            sizes.append(4 * head.block.hidden_size)
        regions = [slice(0, 0)]
        for size in sizes:
            regions.append(slice(start := _aligned(regions[-1].stop), start + size))
        return regions[1:]

    def block_bytes(self, regions: list[slice]) -> int:
        return _aligned(regions[-1].stop) * self.slices


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
