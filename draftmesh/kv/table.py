"""One sequence's blocks in one pool, and the keys under which they are reused."""

import struct
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from draftmesh.v1.common_pb2 import Open


class Window(NamedTuple):
    """The blocks that a windowed group still has."""

    first_slot: int
    blocks: list[int]


class ImagePlace(NamedTuple):
    """Where a tile's tokens lie in a prompt."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(eq=False)
class BlockTable:
    request: Open
    tokens: list[int]  # the sequence's own list, which holds committed tokens only
    # Only the coordinator and its managers write the rest.
    blocks: list[int] = field(default_factory=list)  # for full attention
    windows: list[Window] = field(default_factory=list)  # for each windowed group
    num_slots: int = 0  # leading tokens for which all of those have room
    computed: int = 0  # leading tokens whose keys and values are in them
    published: int = 0  # leading blocks that others can find, and so no one may write
    keys: list[bytes] = field(default_factory=list)  # block hashes, computed lazily
    load: Future[int] | None = None  # is reading part of the prefix hit from a tier
    loading: tuple[Sequence[int], Sequence[bytes]] = ((), ())  # the blocks and keys of `load`
    uses_tiers: bool = True  # until a load fails
    # For recurrent layers:
    state: int = 0  # the index of its state among the worker's
    restore: list[int] = field(default_factory=list)  # the snapshot that its first pass starts from
    stops: set[int] = field(default_factory=set)  # block boundaries that get a snapshot for reuse
    # Blocks for a snapshot, by the number of tokens after which the worker is to write it.
    due: dict[int, list[int]] = field(default_factory=dict)
    latest: tuple[int, list[int]] | None = None  # the answer's last snapshot: boundary and blocks


class Keys:
    """Block hashes for prefix caching, over model, adapter, salt, and tokens and images so far."""

    def __init__(self, block_fingerprint: str, block_size: int) -> None:
        self.block_fingerprint = block_fingerprint  # may change while no sequence is open
        self._size = block_size

    def up_to(self, table: BlockTable, count: int) -> list[bytes]:
        """`table.keys`, with at least `count` of them."""
        keys, size = table.keys, self._size
        if len(keys) < count:
            key = keys[-1] if keys else self._root(table.request)
            new = table.tokens[len(keys) * size : count * size]
            packed = struct.pack(f"<{(count - len(keys)) * size}i", *new)
            images = self._images(table.request)
            for start in range(0, len(packed), 4 * size):
                block = packed[start : start + 4 * size] + images.get(len(keys), b"")
                key = sha256(key + block).digest()
                keys.append(key)
        return keys

    def before(self, table: BlockTable, position: int) -> list[bytes]:
        """The keys of the full blocks among the first `position` tokens."""
        count = position // self._size
        return self.up_to(table, count)[:count]

    def match(self, table: BlockTable, reusable: int, other: BlockTable, count: int) -> bool:
        """Whether the table's `reusable` tokens start with the other's first `count` blocks."""
        if count * self._size > min(reusable, len(other.tokens)):
            return False
        return self.up_to(table, count)[count - 1] == self.up_to(other, count)[count - 1]

    def _images(self, request: Open) -> dict[int, bytes]:
        """By block: the place and digest of each tile that starts in it."""
        images: dict[int, bytes] = {}
        for tile in request.tiles:
            block, named = tile.start // self._size, struct.pack("<i", tile.start) + tile.digest
            images[block] = images.get(block, b"") + named
        return images

    def _root(self, request: Open) -> bytes:
        salt = sha256(request.cache_salt.encode()).digest()
        model = sha256(f"{self.block_fingerprint} {self._size}".encode()).digest()
        root = sha256(model + salt + request.cache_nonce).digest()
        adapter = request.adapter_fingerprint.encode()
        return sha256(b"adapter" + root + adapter).digest() if adapter else root
