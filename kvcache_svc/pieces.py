"""Blocks as a stream of checked pieces, for services that share no memory.

A piece is a ReadLeaseResponse. It is framed here because protobuf would copy its data twice more
on each side.
"""

import struct
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from kvcache_svc.memory import Bytes, Memory, Span

PIECE_BYTES = 1 << 20
_CHECKSUM_TAG, _DATA_TAG = 1 << 3 | 1, 2 << 3 | 2
_HEAD = struct.Struct("<BQB")


class Corrupt(Exception):
    pass


def _head(checksum: int, size: int) -> bytes:
    septets = [size >> shift & 0x7F for shift in range(0, size.bit_length(), 7)]
    varint = bytes([*(septet | 0x80 for septet in septets[:-1]), septets[-1]])
    return _HEAD.pack(_CHECKSUM_TAG, checksum, _DATA_TAG) + varint


def _cut(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Each piece's parts: large spans are split, and small ones go together."""
    parts: list[Span] = []
    room = PIECE_BYTES
    for span in spans:
        while len(span):
            parts.append(span[:room])
            span, room = span[room:], room - len(parts[-1])
            if not room:
                yield parts
                parts, room = [], PIECE_BYTES
    if parts:
        yield parts


def read(memory: Memory[Span], spans: Iterable[Span], into: Bytes) -> None:
    for index, parts in enumerate(_cut(spans)):
        with memory.gathered(parts) as data:
            into[index * PIECE_BYTES :][: len(data)] = data


def write(memory: Memory[Span], spans: Iterable[Span], data: Bytes) -> None:
    for index, parts in enumerate(_cut(spans)):
        memory.scatter(parts, data[index * PIECE_BYTES :][:PIECE_BYTES])


def send(memory: Memory[Span], spans: Iterable[Span]) -> Iterator[bytes]:
    for index, parts in enumerate(_cut(spans)):
        with memory.gathered(parts) as data:
            piece = b"".join([_head(xxh3_64_intdigest(data.data, index), len(data)), data.data])
        yield piece


def receive(pieces: Iterator[bytes], memory: Memory[Span], spans: Iterable[Span]) -> None:
    for index, parts in enumerate(_cut(spans)):
        piece, size = next(pieces, b""), sum(map(len, parts))
        data = np.frombuffer(piece, np.uint8)[-size:]
        if piece[:-size] != _head(xxh3_64_intdigest(data.data, index), size):
            raise Corrupt(f"piece {index} does not match its checksum")
        memory.scatter(parts, data)
