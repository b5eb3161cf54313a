from dataclasses import dataclass


@dataclass(frozen=True)
class Parallelism:
    """How many ranks a verifier has, and whether they split attention by head or by sequence."""

    ranks: int = 1
    data_parallel: bool = False  # each rank attends with all heads, for sequences of its own

    @property
    def slices(self) -> int:
        """How many ranks split a layer's heads, and so each block."""
        return 1 if self.data_parallel else self.ranks

    @property
    def pools(self) -> int:
        return self.ranks // self.slices

    def __str__(self) -> str:
        flag = " --data-parallel-attention" * self.data_parallel
        return f"--tensor-parallel-size {self.ranks}{flag}"
