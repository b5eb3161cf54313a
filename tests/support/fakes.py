from collections import Counter
from concurrent.futures import Future
from itertools import chain, takewhile

from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.groups import Groups
from draftmesh.v1.common_pb2 import Open, Sampling
from draftmesh.v1.kvcache_pb2 import PRESENCE_CACHED
from kvcache_svc.blocks import Blocks, Exhausted


class LocalService:
    """A pool's real bookkeeping, without the process and the memory."""

    has_tiers = True

    def __init__(self, total):
        self.blocks = Blocks(total, lambda first, count: None)
        self.calls = 0  # that a worker waits for
        self.tier, self.loads = set(), []  # its keys, and the loads for a test to end

    def lookup(self, keys):
        cached = self.blocks.policy.cached
        return [PRESENCE_CACHED if key in cached else self.stored([key]) for key in keys]

    def stored(self, keys):
        return sum(key in self.tier for key in keys)

    def acquire(self, count, keys, traceparent="", wait=True, reuse=None):
        future = Future()
        self.calls += 1
        try:
            future.set_result(self.blocks.acquire("writer", count, keys))
        except Exhausted:
            future.set_result(([], 0))
        return future

    def load(self, blocks, keys, traceparent=""):
        self.loads.append(Future())
        return self.loads[-1]

    def publish(self, blocks, keys, start):
        self.blocks.publish("writer", blocks, keys, start)

    def release(self, blocks):
        self.blocks.release("writer", blocks)

    def audit(self):
        self.blocks.audit()
        assert self.blocks.free == self.blocks.total


def leading_cached(service, keys):
    """How many of the leading keys are in the pool."""
    return len(list(takewhile(PRESENCE_CACHED.__eq__, service.lookup(keys))))


def audit_writer(service, pool, tables, groups):
    """The service holds for the writer just what its tables have, and each has what it needs."""
    spares = pool._spares
    held = Counter([*spares.blocks, *(spares._ordered.result()[0] if spares._ordered else ())])
    for table in tables:
        snapshots = [table.restore, *table.due.values(), table.latest[1] if table.latest else []]
        assert {*map(len, snapshots)} <= {0, groups.snapshot_blocks}
        assert all(position > table.computed for position in table.due)
        for window, (first_slot, _) in zip(groups.windows, table.windows, strict=True):
            behind = table.computed - first_slot
            assert min(window, table.computed) <= behind < window + 2 * groups.block_size
        held.update(chain(table.blocks, *snapshots, *(each.blocks for each in table.windows)))
    assert held == service.blocks._held["writer"]
    assert not groups.snapshot_blocks or len({table.state for table in tables}) == len(tables)


def local_pool(total, block_size, **groups):
    service = LocalService(total)
    pool = Coordinator(service, "model", Groups(block_size, **groups))
    pool.service = service
    return pool


def opening(prompt, sequence_id=1, max_tokens=100, **sampling):
    return Open(
        sequence_id=sequence_id,
        prompt_token_ids=prompt,
        sampling=Sampling(max_tokens=max_tokens, **sampling),
    )
