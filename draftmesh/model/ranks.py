from dataclasses import dataclass, field

import torch
from torch import Tensor, distributed
from torch.nn import functional

from draftmesh.runtime.parallelism import Parallelism


@dataclass(frozen=True)
class RankGroup:
    """One rank's place among those that compute a model. All make the same calls, in one order."""

    parallelism: Parallelism = field(default_factory=Parallelism)
    rank: int = 0
    # On GPUs, ranks split the inputs of a block's last matrix and add up their results,
    # which takes half the collectives, and gives one rank's results only to rounding.
    sums: bool = False

    @property
    def size(self) -> int:
        return self.parallelism.ranks

    @property
    def for_attention(self) -> "RankGroup":
        """The ranks that share a layer's heads with this one."""
        return RankGroup() if self.parallelism.data_parallel else self

    def owns(self, rank: int) -> bool:
        """Whether this rank has a slice of the blocks in that rank's pool."""
        return rank == self.rank or not self.parallelism.data_parallel

    def share(self, count: int, each: int = 1) -> slice:
        """This rank's part of `count` things of size `each`. With too few, ranks share one."""
        first = count * self.rank // self.size
        return slice(first * each, max(first + 1, count * (self.rank + 1) // self.size) * each)

    def once(self, term: Tensor | None) -> Tensor | None:
        """For a term that only one rank may add before `sum`."""
        return None if self.rank else term

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def gather(self, x: Tensor, count: int) -> Tensor:
        """Joins the ranks' shares of `count` columns."""
        if self.size == 1:
            return x
        padded = functional.pad(x, (0, -(-count // self.size) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded)
        shares = [RankGroup(self.parallelism, rank).share(count) for rank in range(self.size)]
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, shares, strict=True)], 1)

    def texts(self, text: str) -> list[str]:
        """Every rank's. They cross as bytes, since torch's object collectives would unpickle."""
        if self.size == 1:
            return [text]
        data = torch.tensor(list(text.encode()), dtype=torch.uint8)
        sizes = self.gather(torch.tensor([[len(data)]]), self.size)[0].tolist()
        padded = functional.pad(data, (0, max(sizes) + 1 - len(data)))[None]
        rows = self.gather(padded, self.size * padded.shape[1]).view(self.size, -1).tolist()
        return [bytes(row[:size]).decode() for row, size in zip(rows, sizes, strict=True)]
