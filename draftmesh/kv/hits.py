"""Finds the longest prefix after which every group of layers can go on."""

from itertools import takewhile

from draftmesh.kv.managers import Hit, Manager
from draftmesh.kv.service import Service
from draftmesh.v1.kvcache_pb2 import PRESENCE_CACHED, PRESENCE_STORED


def find_hit(service: Service, managers: list[Manager], chain: list[bytes], tiers: bool) -> Hit:
    """The first manager is for full attention, whose keys are the chain."""
    least = PRESENCE_STORED if tiers else PRESENCE_CACHED
    found: dict[bytes, int] = {}

    def look_up(keys: list[bytes]) -> None:
        if new := [key for key in dict.fromkeys(keys) if key not in found]:
            found.update(zip(new, service.lookup(new), strict=True))

    def may_exist(key: bytes) -> bool:
        return found.get(key, least) >= least

    # One key for each boundary rules most of them out, so only a few need all theirs looked up.
    samples = list(map(managers[-1].key, chain))
    look_up(chain + samples)
    matched = len(list(takewhile(may_exist, chain)))
    for boundary in range(matched, 0, -1):
        if not may_exist(samples[boundary - 1]):
            continue
        others = [key for manager in managers[1:] for key in manager.hit_keys(chain, boundary)]
        if all(map(may_exist, others)):
            look_up(others)
        if all(map(may_exist, others)):
            keys = chain[:boundary] + others
            cached = [key for key in keys if found[key] == PRESENCE_CACHED]
            stored = [key for key in keys if found[key] == PRESENCE_STORED]
            return Hit(boundary, matched, cached, stored)
    return Hit(0, matched, [], [])
