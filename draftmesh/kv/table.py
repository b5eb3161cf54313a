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


@dataclass(eq=False)
class BlockTable:
    request: Open
    tokens: list[int]  # the sequence's own list, which holds committed tokens only
    # Only WorkerPool writes these:
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # leading tokens whose keys and values are in `blocks`
    published: int = 0  # leading blocks that others can find, and so no one may write
    keys: list[bytes] = field(default_factory=list)  # block hashes, computed lazily
    load: Future[int] | None = None  # is filling the blocks after `computed` from a tier
    # And only HybridPool these:
    windows: list[Window] = field(default_factory=list)
    loading: tuple[Sequence[int], Sequence[bytes]] = ((), ())  # the blocks and keys of `load`
    uses_tiers: bool = True  # until a load fails
    state: int = 0  # which of the worker's recurrent states is its own
    restore: list[int] = field(default_factory=list)  # the snapshot that its first pass starts from
    stops: set[int] = field(default_factory=set)  # block boundaries that get a snapshot for reuse
    # Blocks for a snapshot, by the number of tokens after which the worker is to write it.
    due: dict[int, list[int]] = field(default_factory=dict)
    latest: tuple[int, list[int]] | None = None  # the answer's last snapshot, after its boundary


class Keys:
    """Block hashes for prefix caching, over model, adapter, salt and all tokens up to there."""

    def __init__(self, fingerprint: str, block_size: int) -> None:
        self._model = sha256(f"{fingerprint} {block_size}".encode()).digest()
        self._size = block_size

    def up_to(self, table: BlockTable, count: int) -> list[bytes]:
        """`table.keys`, with at least `count` of them."""
        keys, size = table.keys, self._size
        if len(keys) < count:
            key = keys[-1] if keys else self._root(table.request)
            new = table.tokens[len(keys) * size : count * size]
            packed = struct.pack(f"<{(count - len(keys)) * size}i", *new)
            for start in range(0, len(packed), 4 * size):
                key = sha256(key + packed[start : start + 4 * size]).digest()
                keys.append(key)
        return keys

    def _root(self, request: Open) -> bytes:
        salt = sha256(request.cache_salt.encode()).digest()
        root = sha256(self._model + salt + request.cache_nonce).digest()
        adapter = request.adapter_fingerprint.encode()
        return sha256(b"adapter" + root + adapter).digest() if adapter else root
