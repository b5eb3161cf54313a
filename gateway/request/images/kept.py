"""Resized images that all preparers share, so that a conversation's are decoded only once."""

import mmap
import struct
from hashlib import sha256

import msgspec
from xxhash import xxh3_128_digest

from draftmesh.runtime.transport import MAX_PIXEL_BYTES
from draftmesh.v1.common_pb2 import ImageInput, Tile
from gateway.request.images.resizing import Tiled

_ENTRIES = 1024
_ENTRY = struct.Struct("32sQQ16s")  # a key, and its record's offset, size and checksum
_NEXT = struct.Struct("QQ")  # the entry and the offset that are written next
_Record = tuple[bytes, int, list[str], list[bytes]]  # the key, decoded pixels, texts and tiles


class KeptImages:
    """Create it before the preparers are forked. New records overwrite the oldest.

    A preparer may be killed at any time, so there is no lock. A record that is torn or
    overwritten fails its checksum, and the image is decoded again.
    """

    def __init__(self, size_bytes: int = MAX_PIXEL_BYTES) -> None:
        self._records = mmap.mmap(-1, size_bytes)  # a page takes memory once it is written
        self._entries = mmap.mmap(-1, _ENTRIES * _ENTRY.size)
        self._next = mmap.mmap(-1, _NEXT.size)

    @staticmethod
    def key(scope: str, rule: ImageInput, file: bytes) -> bytes:
        """`scope` is the request's, as for its blocks."""
        parts = (scope.encode(), rule.SerializeToString(), file)
        return sha256(b"".join(sha256(part).digest() for part in parts)).digest()

    def get(self, key: bytes) -> tuple[Tiled, int] | None:
        """With the number of pixels that its file has."""
        if (place := self._place_of(key)) is None:
            return None
        _, offset, size, checksum = _ENTRY.unpack_from(self._entries, place)
        if xxh3_128_digest(record := self._records[offset : offset + size]) != checksum:
            return None
        its_key, pixels, texts, tiles = msgspec.msgpack.decode(record, type=_Record)
        return (Tiled(texts, [*map(Tile.FromString, tiles)]), pixels) if its_key == key else None

    def put(self, key: bytes, image: Tiled, pixels: int) -> None:
        tiles = [tile.SerializeToString() for tile in image.tiles]
        record = msgspec.msgpack.encode((key, pixels, image.texts, tiles))
        if (size := len(record)) > len(self._records):
            return
        entry, offset = _NEXT.unpack_from(self._next)
        offset = offset if offset + size <= len(self._records) else 0
        _NEXT.pack_into(self._next, 0, entry + 1, offset + size)
        self._records[offset : offset + size] = record
        if (place := self._place_of(key)) is None:
            place = entry % _ENTRIES * _ENTRY.size
        _ENTRY.pack_into(self._entries, place, key, offset, size, xxh3_128_digest(record))

    def _place_of(self, key: bytes) -> int | None:
        place = self._entries.find(key, 0)
        return place if place >= 0 and not place % _ENTRY.size else None
