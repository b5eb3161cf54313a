from dataclasses import dataclass, field


@dataclass(frozen=True)
class Parallelism:
    """How many ranks a verifier has, and whether they split attention by head or by sequence."""

    ranks: int = 1
    data_parallel: bool = False  # each rank attends with all heads, for sequences of its own
    # The hosts that share the ranks. They change no bit, so the fingerprint's repr omits them.
    nodes: int = field(default=1, repr=False)

    @property
    def slices(self) -> int:
        """How many ranks split a layer's heads, and so each block."""
        return 1 if self.data_parallel else self.ranks

    @property
    def pools(self) -> int:
        return self.ranks // self.slices

    @property
    def local(self) -> "Parallelism":
        """The ranks, slices and pools of one host."""
        return Parallelism(self.ranks // self.nodes, self.data_parallel)

    @property
    def parts(self) -> int:
        """How many hosts have slices of each block."""
        return 1 if self.data_parallel else self.nodes

    def __str__(self) -> str:
        flags = " --data-parallel-attention" * self.data_parallel
        flags += f" --nnodes {self.nodes}" * (self.nodes > 1)
        return f"--tensor-parallel-size {self.ranks}{flags}"
