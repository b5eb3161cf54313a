"""Encodes images between steps, in pieces, and keeps the results for other requests."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch

from draftmesh.drafting.cost_model import CostModel
from draftmesh.model.layers.encoder import finish
from draftmesh.model.layers.images import ImageRows
from draftmesh.model.vision.encoder import ImageEncoder
from draftmesh.runtime.telemetry import metrics
from draftmesh.v1.common_pb2 import Tile
from verifier_svc.prompt_images import Encoding
from verifier_svc.scheduler import Chunk

_CACHE_BYTES = 256 << 20  # in host memory, as all finished encodings are
_MOST_UNFINISHED = 2  # on a GPU, where the warm-up must reserve their activations
_PIECE_ROWS = 10  # a piece has the arithmetic of this many of the text model's rows
_TILES = metrics.counter("draftmesh_image_tiles_total", "Encoded, or reused.", "outcome")
_TILES.labels("encoded")  # so that a rate's first rise shows

_Key = tuple[str, bytes, bytes]  # those who share blocks share encodings: salt, nonce and digest


@contextmanager
def reserving_for_images(encoder: ImageEncoder | None) -> Iterator[None]:
    """Around a GPU's warm-up. Holds the unfinished encodings of the largest tiles beside it."""
    if encoder is None:
        yield
        return
    spec = encoder.spec
    rows = max(1, math.isqrt(spec.max_tile_tokens))
    columns = max(1, math.ceil(spec.max_tile_tokens / rows))
    pixels = bytes(3 * rows * columns * spec.input.token_side**2)
    tile = Tile(rows=rows, columns=columns, pixels=pixels)
    features = finish(encoder.pieces(tile))
    # Between pieces, a patch has a layer's input and output, and its queries, keys and values.
    width = max((each.attention.output.outputs for each in spec.layers), default=0)
    turns = 4 * spec.layers[0].attention.head_dim if spec.rope else 0
    paused = (5 * width + turns) * rows * columns * spec.merge**2 + features.numel()
    held = features.new_empty(_MOST_UNFINISHED, paused)
    del features
    yield
    finish(encoder.pieces(tile))  # again, since recording a graph has freed its memory
    del held


class Images:
    def __init__(
        self,
        encoder: ImageEncoder,
        cost: CostModel,
        row_multiplications: float,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self._encoder, self._cost, self._clock = encoder, cost, clock
        self._piece_multiplications = _PIECE_ROWS * row_multiplications
        self._most_unfinished = math.inf if encoder.device.type == "cpu" else _MOST_UNFINISHED
        # An unfinished one ends with the last sequence that waits for it.
        self._encodings = WeakValueDictionary[_Key, Encoding]()
        self._recent = OrderedDict[_Key, Encoding]()  # finished, least recently used first
        self._recent_bytes = 0

    def encode(self, chunk: Chunk) -> None:
        """Works on the chunk's tile for the time that its rows would have added to a pass."""
        sequence, place = chunk.sequence, chunk.tile
        assert place
        tile, request = sequence.images.tiles[place], sequence.request
        key = (request.cache_salt, request.cache_nonce, tile.digest)
        ns = self._cost.ns(1 + chunk.tile_rows) - self._cost.ns(1)
        if (encoding := self._encodings.get(key)) is None:
            unfinished = [each for each in self._encodings.items() if each[1].features is None]
            if len(unfinished) >= self._most_unfinished:  # so the time goes to the oldest
                if not self._advance(*unfinished[0], ns):
                    return
                ns = 0
            pieces = self._encoder.pieces(tile, self._piece_multiplications)
            encoding = self._encodings[key] = Encoding(pieces)
        elif place not in sequence.images.encodings:
            _TILES.labels("reused").inc()
        sequence.images.encodings[place] = encoding
        self._advance(key, encoding, ns)

    def rows_of(self, chunks: list[Chunk], tokens: list[int]) -> ImageRows | None:
        """For a pass over the chunks. It puts the stand-in token into `tokens` at those rows."""
        rows, features, first, spec = list[int](), [], 0, self._encoder.spec
        for chunk in chunks:
            images = chunk.sequence.images
            for place in images.within(chunk.start, chunk.end):
                start, end = max(chunk.start, place.start), min(chunk.end, place.end)
                rows += range(first + start - chunk.start, first + end - chunk.start)
                whole = images.encodings[place].features
                part = whole[start - place.start : end - place.start]
                features.append(part.to(self._encoder.device))
                if end == place.end and not chunk.tile:
                    del images.encodings[place]
            first += chunk.rows
        for row in rows:
            tokens[row] = spec.stand_in_token
        return ImageRows(rows, torch.cat(features), spec.bidirectional) if rows else None

    def _advance(self, key: _Key, encoding: Encoding, ns: float) -> bool:
        """Runs one piece, and more while the longest so far would still fit. True once it ends."""
        now, longest = self._clock(), 0
        deadline = now + ns
        try:
            while encoding.features is None and (not longest or now + longest <= deadline):
                next(encoding.pieces)
                self._encoder.end_piece()
                before, now = now, self._clock()
                longest = max(1, longest, now - before)
        except StopIteration as end:
            encoding.features = end.value.cpu()
            _TILES.labels("encoded").inc()
        _, nonce, _ = key
        if encoding.features is not None and not nonce:
            self._keep(key, encoding)
        return encoding.features is not None

    def _keep(self, key: _Key, encoding: Encoding) -> None:
        if self._recent.pop(key, None) is None:
            self._recent_bytes += encoding.features.nbytes
        self._recent[key] = encoding
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].features.nbytes
