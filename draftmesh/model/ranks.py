from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, distributed

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.parallelism import Parallelism
from draftmesh_kernels.collectives import Collectives, TorchCollectives


@dataclass(frozen=True)
class RankGroup:
    """One rank's place among those that compute a model. All make the same calls, in one order.

    Each value is computed whole by some rank and copied to the others, so it has one rank's bits.
    """

    parallelism: Parallelism = field(default_factory=Parallelism)
    rank: int = 0
    collectives: Collectives = field(default_factory=TorchCollectives)
    # GPUs instead split the inputs of a block's last matrix, and add up their results. That takes
    # half the collectives, and gives one rank's results only to rounding.
    sums: bool = False

    @property
    def size(self) -> int:
        return self.parallelism.ranks

    @property
    def for_attention(self) -> "RankGroup":
        """The ranks that share a layer's heads with this one."""
        return RankGroup() if self.parallelism.data_parallel else self

    @property
    def summing(self) -> "RankGroup":
        """The ranks whose results of a block add up to the whole."""
        return self if self.sums else RankGroup()

    def owns(self, rank: int) -> bool:
        """Whether this rank has a slice of the blocks in that rank's pool."""
        return rank == self.rank or not self.parallelism.data_parallel

    def shares(self, count: int, each: int = 1) -> list[slice]:
        """Each rank's part of `count` things of size `each`. With too few, ranks share one."""
        firsts = [count * rank // self.size for rank in range(self.size)]
        ends = zip(firsts, [*firsts[1:], count], strict=True)
        return [slice(first * each, max(first + 1, end) * each) for first, end in ends]

    def share(self, count: int, each: int = 1) -> slice:
        return self.shares(count, each)[self.rank]

    def gather(self, x: Tensor, count: int, each: int = 1) -> Tensor:
        """Joins the ranks' shares of the columns."""
        if self.size == 1:
            return x
        return self.collectives.gather(x, self.shares(count, each), self.rank)

    def merge(self, x: Tensor, keys: Tensor, count: int) -> Tensor:
        """Takes each row from the rank whose share of `count` has its key. It may overwrite x."""
        if self.size == 1:
            return x
        if not self.sums:
            return self.collectives.merge(x, keys, self.shares(count), self.rank)
        own = self.share(count)
        return self.sum(torch.where(((keys >= own.start) & (keys < own.stop)).view(-1, 1), x, 0))

    def once(self, term: Tensor | None) -> Tensor | None:
        """For a term that only one rank may add before `sum`."""
        return None if self.rank else term

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """One rank's DraftmeshError is raised on all. The block must make no collective call."""
        problem = ""
        try:
            yield
        except DraftmeshError as error:
            problem = str(error)
        for each in filter(None, self.texts(problem)):
            raise DraftmeshError(each)

    def texts(self, text: str) -> list[str]:
        """Every rank's. They cross as bytes, since torch's object collectives would unpickle."""
        if self.size == 1:
            return [text]
        data = bytearray(text.encode())
        length = torch.tensor([[len(data)]], dtype=torch.int32).view(torch.float32)
        lengths = self.gather(length, self.size).view(torch.int32)[0].tolist()
        words = max(lengths) // 4 + 1
        padded = torch.frombuffer(data.ljust(4 * words), dtype=torch.float32)[None]
        rows = self.gather(padded, self.size, words).view(self.size, -1).numpy()
        return [row.tobytes()[:size].decode() for row, size in zip(rows, lengths, strict=True)]
