"""One sequence's blocks in one pool, and the keys under which they are reused."""

import struct
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import sha256

from draftmesh.v1.common_pb2 import Open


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
