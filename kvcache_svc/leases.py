import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvcache_svc.blocks import Blocks

_SHARE = 0.5  # the most of a pool that leases may pin, so that its writer never starves


class NoLease(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Loan:
    blocks: list[int]
    keys: Sequence[bytes]
    deadline: float


class Leases:
    """Holds published blocks for another pool to copy, for `seconds` at most."""

    def __init__(self, blocks: Blocks, seconds: float, clock: Callable[[], float]) -> None:
        self.seconds = seconds
        self._blocks = blocks
        self._clock = clock
        self._loans: dict[int, Loan] = {}  # the oldest first
        self._lent: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._loans)

    def lend(self, keys: Sequence[bytes]) -> int:
        room, count = int(self._blocks.total * _SHARE) - len(self._lent), 0
        for block in (matched := self._blocks.policy.match(keys)):
            room -= block not in self._lent
            if room < 0:
                break
            count += 1
        loan = Loan(matched[:count], keys[:count], self._clock() + self.seconds)
        self._blocks.acquire(loan, count, loan.keys)
        self._lent.update(loan.blocks)
        self._loans[lease_id := secrets.randbits(64)] = loan
        return lease_id

    def find(self, lease_id: int) -> Loan:
        if lease_id not in self._loans:
            raise NoLease("the lease has ended")
        return self._loans[lease_id]

    def end(self, lease_id: int) -> None:
        loan = self.find(lease_id)
        del self._loans[lease_id]
        for block in loan.blocks:
            self._lent[block] -= 1
            if not self._lent[block]:
                del self._lent[block]
        self._blocks.drop(loan)

    def expire(self) -> None:
        while (
            self._loans and self._loans[oldest := next(iter(self._loans))].deadline <= self._clock()
        ):
            self.end(oldest)
