from concurrent.futures import Future

from draftmesh.kv.service import Acquired, Service
from draftmesh.kv.table import BlockTable


class Spares:
    """Empty blocks that are acquired ahead of need, so that a decoding step waits for no call."""

    def __init__(self, service: Service) -> None:
        self.blocks: list[int] = []
        # Allocations that failed for lack of blocks. They are not retried until some are freed.
        self.refused: set[tuple[BlockTable, int]] = set()
        self._service = service
        self._ordered: Future[Acquired] | None = None

    def restock(self, count: int) -> None:
        """Orders blocks in the background, up to `count` in all."""
        if self._ordered and self._ordered.done():
            self._collect()
        if count > len(self.blocks) and not self._ordered:
            self._ordered = self._service.acquire(count - len(self.blocks), ())

    def take(self, table: BlockTable, count: int) -> list[int]:
        """Returns no blocks if there are too few, even after waiting for more."""
        if count > len(self.blocks):
            self._collect()
        if count > len(self.blocks) and (table, count) not in self.refused:
            self.restock(count)
            self._collect()
        if count > len(self.blocks):
            self.refused.add((table, count))
            return []
        return [self.blocks.pop() for _ in range(count)]

    def release(self) -> bool:
        """Gives all of them back to the pool. False if there are none."""
        self._collect()
        blocks, self.blocks = self.blocks, []
        if blocks:
            self._service.release(blocks)
        return bool(blocks)

    def _collect(self) -> None:
        if self._ordered:
            self.blocks += self._ordered.result()[0]
            self._ordered = None
