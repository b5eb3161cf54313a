from collections.abc import Sequence

from kvcache_svc.tables import Line


class Unsaved:
    """The blocks that were published or released since the tiers last saw them, in that order.

    A block is copied with no reference and no lock, so that saving never keeps it from a sequence.
    The copy is good if the block is still `reading` afterwards.
    """

    def __init__(self) -> None:
        self.reading: int | None = None
        self._line = Line()

    def add(self, block: int, key: bytes) -> None:
        self._line.remove([block])
        self._line.append(block, key)

    def discard(self, blocks: Sequence[int]) -> None:
        """Call before they are written again."""
        self._line.remove(blocks)
        if self.reading in blocks:
            self.reading = None

    def take(self) -> tuple[int, bytes] | None:
        self.reading = block = next(iter(self._line), None)
        return None if block is None else (block, self._line.remove([block])[0])
