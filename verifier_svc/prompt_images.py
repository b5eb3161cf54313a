"""Where a sequence's images lie, and which are encoded. Plain Python, for the scheduler."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from draftmesh.kv.table import ImagePlace
from draftmesh.v1.common_pb2 import Tile


@dataclass(eq=False)
class Encoding:
    """Of one tile. The sequences that have the tile share it."""

    pieces: Generator[None, None, Any]
    features: Any = None  # a tensor, once the pieces have all run


@dataclass(frozen=True)
class PausedPass:
    """The text model's pass over a tile, of which some layers have run. See `Chunk.part`."""

    rows: int = 0  # the work that is done
    features: Any = None  # a tensor, once a layer has run


class PromptImages:
    def __init__(self, tiles: Sequence[Tile], bidirectional: bool = False) -> None:
        """With `bidirectional`, a tile's tokens attend to one another."""
        self.tiles = {ImagePlace(tile.start, tile.rows, tile.columns): tile for tile in tiles}
        self.places = tuple(self.tiles)
        self.encodings: dict[ImagePlace, Encoding] = {}  # only `Images` writes it
        self.paused = PausedPass()  # the runner writes it, and it ends with the sequence's blocks
        self._bidirectional = bidirectional

    def within(self, start: int, end: int) -> list[ImagePlace]:
        return [place for place in self.places if place.start < end and start < place.end]

    def next_to_encode(self, start: int, end: int) -> ImagePlace | None:
        """The first tile among those tokens that has no features yet."""
        for place in self.within(start, end):
            if place not in self.encodings or self.encodings[place].features is None:
                return place
        return None

    def chunk_end(self, start: int, end: int) -> int:
        """Moves `end` out of a tile whose tokens must be computed together."""
        if self._bidirectional:
            for place in self.within(end - 1, end):
                if end < place.end:
                    return place.start if start < place.start else place.end
        return end
