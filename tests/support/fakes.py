from concurrent.futures import Future
from itertools import takewhile

from draftmesh.kv.blocks import WorkerPool
from draftmesh.v1.common_pb2 import Open, Sampling
from kvcache_svc.blocks import Blocks, Exhausted


class LocalService:
    """A pool's real bookkeeping, without the process and the memory."""

    def __init__(self, total):
        self.blocks = Blocks(total, lambda first, count: None)
        self.calls = 0  # that a worker waits for
        self.tier, self.loads = set(), []  # its keys, and the loads for a test to end

    def lookup(self, keys):
        return len(self.blocks.policy.match(keys))

    def acquire(self, count, keys, traceparent=""):
        future = Future()
        self.calls += 1
        try:
            future.set_result(self.blocks.acquire("writer", count, keys))
        except Exhausted:
            future.set_result(([], 0))
        return future

    def stored(self, keys):
        return sum(1 for _ in takewhile(self.tier.__contains__, keys))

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


def local_pool(total, block_size):
    service = LocalService(total)
    pool = WorkerPool(service, "model", block_size)
    pool.service = service
    return pool


def opening(prompt, sequence_id=1, max_tokens=100, **sampling):
    return Open(
        sequence_id=sequence_id,
        prompt_token_ids=prompt,
        sampling=Sampling(max_tokens=max_tokens, **sampling),
    )
