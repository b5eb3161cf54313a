"""Finds the longest prefix after which every group of layers can go on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from draftmesh.kv.blocks import Service
from draftmesh.kv.groups import Groups
from draftmesh.v1.kvcache_pb2 import Presence


def window_key(key: bytes, group: int) -> bytes:
    """Of that windowed group's block for the same tokens as the block with `key`."""
    return b"%sw%d" % (key, group)


def snapshot_keys(key: bytes, blocks: int) -> list[bytes]:
    """Of the recurrent state after the block with `key`."""
    return [b"%ss%d" % (key, number) for number in range(blocks)]


def keys_beside(chain: Sequence[bytes], boundary: int, groups: Groups) -> list[bytes]:
    """What going on after `boundary` blocks of a chain needs beside them: windows, then state."""
    keys = [
        window_key(chain[index], group)
        for group, window in enumerate(groups.windows)
        for index in groups.window_before(boundary, window)
    ]
    return keys + snapshot_keys(chain[boundary - 1], groups.snapshot_blocks) if boundary else []


@dataclass(frozen=True)
class Hit:
    boundary: int  # in blocks
    known: int  # the chain's leading blocks that are there. Past the boundary, a group lacks some.
    cached: list[bytes]  # the keys that it needs from the pool
    stored: list[bytes]  # and from the tiers


def find_hit(service: Service, chain: list[bytes], groups: Groups, tiers: bool) -> Hit:
    least = Presence.PRESENCE_STORED if tiers else Presence.PRESENCE_CACHED
    found: dict[bytes, int] = {}

    def probe(keys: list[bytes]) -> None:
        if new := [key for key in keys if key not in found]:
            found.update(zip(new, service.probe(new), strict=True))

    def present(key: bytes) -> bool:
        """Or not yet probed."""
        return found.get(key, least) >= least

    # One key for each boundary rules most of them out.
    signs = [
        snapshot_keys(key, 1)[0] if groups.snapshot_blocks else window_key(key, 0) for key in chain
    ]
    probe(chain + signs)
    known = len(list(takewhile(present, chain)))
    for boundary in range(known, 0, -1):
        if not present(signs[boundary - 1]):
            continue
        beside = keys_beside(chain, boundary, groups)
        if all(map(present, beside)):
            probe(beside)
        if all(map(present, beside)):
            keys = chain[:boundary] + beside
            cached = [key for key in keys if found[key] == Presence.PRESENCE_CACHED]
            stored = [key for key in keys if found[key] == Presence.PRESENCE_STORED]
            return Hit(boundary, known, cached, stored)
    return Hit(0, known, [], [])
