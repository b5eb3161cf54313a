"""The real relay, verifier, drafter and pool in one thread. A seeded schedule is the network."""

import queue
from collections import Counter, deque
from contextlib import suppress
from functools import partial

from draftmesh.config.options import GatewayOptions
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.engine import Engine as DrafterEngine
from draftmesh.drafting.proposers.lookups.proposer import Lookups
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.groups import Groups
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.common_pb2 import Hello, Lease, Transfer
from draftmesh.v1.drafter_pb2 import ProposeResponse
from draftmesh.v1.verifier_pb2 import VerifyResponse
from gateway.routing import Relay
from kvcache_svc.blocks import Exhausted
from kvcache_svc.leases import Leases, NoLease
from support import toy
from support.fakes import LocalService, audit_writer
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.scheduler import Scheduler
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator

MAX_LENGTH = 40


class Cache(LocalService):
    """A pull starts at once, and ends when the schedule says."""

    def __init__(self, world, address, total):
        super().__init__(total)
        self.world, self.address, self.memory, self.pulls = world, address, {}, []
        self.leases = Leases(self.blocks, 10, lambda: world.now)

    def lend(self, keys):
        return Lease(address=self.address, id=self.leases.lend(keys))

    def end_lease(self, lease):
        with suppress(NoLease):
            self.leases.end(lease.id)

    def pull(self, lease, keys, on_done, traceparent=""):
        lender, cancelled = self.world.verifiers[lease.address].cache, []
        try:
            lent = lender.leases.find(lease.id).blocks[: len(keys)]
            blocks, cached = self.blocks.acquire(on_done, len(lent), keys[: len(lent)])
        except (NoLease, Exhausted) as error:
            on_done(Transfer(outcome="late" if isinstance(error, NoLease) else "no_room"))
            return lambda: None

        def finish():
            for source, target in list(zip(lent, blocks, strict=True))[cached:]:
                for offset in range(toy.BLOCK_SIZE):
                    self.memory[target, offset] = lender.memory.get((source, offset))
            transfer = Transfer(outcome="failed")
            if not cancelled and lender is self.world.verifiers[lease.address].cache:
                with suppress(NoLease):
                    lender.leases.end(lease.id)
                    self.blocks.publish(on_done, blocks[cached:], keys[cached : len(lent)], cached)
                    transfer = Transfer(outcome="done", transport="ipc", moved_blocks=len(lent))
            self.blocks.drop(on_done)
            on_done(transfer)

        self.pulls.append(finish)
        return lambda: cancelled.append(True)


class Verifier:
    def __init__(self, world, address):
        self.world, self.address, self.frozen_until = world, address, 0
        self.hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            max_model_len=MAX_LENGTH,
            block_size=toy.BLOCK_SIZE,
            max_num_seqs=world.rng.choice([1, 3, 8]),
        )
        self.greeting = VerifyResponse(hello=self.hello)
        self.start(new_cache=True)

    def start(self, new_cache):
        rng = self.world.rng
        if new_cache:
            self.rows = rng.choice([3, 8, 50])
            self.groups = Groups(toy.BLOCK_SIZE, *self.world.model, self.rows)
            blocks = self.groups.blocks_needed(MAX_LENGTH) * rng.choice([10, 12, 16, 60]) // 10
            self.cache = Cache(self.world, self.address, blocks)
        self.cache.blocks.drop("writer")
        self.unread, pool = [], Coordinator(self.cache, "toy", self.groups)
        self.scheduler = Scheduler(pool, self.hello.max_num_seqs, self.rows)
        runner = toy.Runner(self.cache.memory)
        if any(self.world.model):
            runner = toy.HybridRunner(self.cache.memory, self.groups, self.world.seen)
        policy, overlap = (
            DraftPolicy(rng.choice([2, 5]), 0, CostModel(1e6, 1e4)),
            rng.random() < 0.3,
        )
        lookups = (
            [Lookups(["suffix", "recycle"], runner.top_tokens, lambda _: b" word")]
            if rng.random() < 0.2
            else []
        )
        self.engine = Engine(
            self,
            [self.scheduler],
            runner,
            Speculator(policy, toy.VOCAB_SIZE, lookups, overlap),
            Liveness(lambda: 0, 1e9, lambda: None),
            partial(Session, toy.VOCAB_SIZE, MAX_LENGTH),
        )

    def crash(self, new_cache=False):
        self.world.seen["preemptions"] += self.scheduler.preempted
        for wire in self.world.wires:
            if wire.worker is self:
                wire.stream = None
        self.start(new_cache)

    def receive(self, timeout):
        unread, self.unread = self.unread, []
        return unread

    def peek(self):
        return [request for _, request in self.unread if request]

    def wake(self):
        pass

    def take(self, stream, request):
        self.unread.append((stream, request))

    def act(self):
        if self.cache.pulls and self.world.rng.random() < 0.3:
            self.cache.pulls.pop(0)()
        self.cache.leases.expire()
        try:
            self.engine.turn()
        except toy.Crash:
            for wire in self.world.wires:  # what it has sent still arrives
                while wire.worker is self and wire.stream and not wire.stream.outbox.empty():
                    wire.link.received(wire.stream.outbox.get())
            self.crash()
        if any(self.world.model):
            tables = [sequence.table for sequence in self.scheduler.running]
            audit_writer(self.cache, self.scheduler.pool, tables, self.groups)


class Drafter:
    greeting = ProposeResponse(hello=Hello(protocol_version=PROTOCOL_VERSION))

    def __init__(self, rng):
        self.engine = DrafterEngine([toy.Proposer(rng)], toy.VOCAB_SIZE)
        self.frozen_until, self.streams = 0, {}

    def take(self, stream, request):
        if request is not None:
            stream.send(self.engine.round(self.streams.setdefault(stream, {}), request))


class Wire:
    """One stream. When it breaks, what was under way is lost, and each side learns in its time."""

    def __init__(self, world, link, worker):
        self.world, self.link, self.worker = world, link, worker
        self.stream, self.sent, self.unnoticed = None, deque(), []
        link._hang_up = self.cut

    def cut(self):
        self.unnoticed += [self.stream] if self.stream else []
        self.stream = None

    def gateway_side(self):
        if self.stream is None and self.link.up:
            self.link.disconnected()
        elif self.stream is None:
            if self.worker.frozen_until <= self.world.now:
                self.stream, self.sent = Stream(self.cut), deque()
                self.link.received(self.worker.greeting)
        else:
            for _ in range(self.world.rng.randint(0, 4)):
                with suppress(queue.Empty):
                    self.link.received(self.stream.outbox.get_nowait())
            if (request := self.link.next_request()) is not None:
                self.sent.append(request)

    def worker_side(self):
        if self.unnoticed and self.world.rng.random() < 0.3:
            self.worker.take(self.unnoticed.pop(), None)
        if self.stream and self.sent:
            self.worker.take(self.stream, self.sent.popleft())
        if self.stream and isinstance(self.worker, Verifier) and self.stream.outbox.empty():
            self.stream.send(self.worker.engine.heartbeat(self.stream))


class World:
    def __init__(self, rng, model=((), 0)):
        """`model` has its windowed groups' windows, and the blocks of a snapshot."""
        self.rng, self.model, self.now, self.seen = rng, model, 0, Counter()
        decoders = tuple(f"verifier:{n}" for n in range(rng.randint(1, 3)))
        prefills = tuple(f"prefill:{n}" for n in range(rng.randint(0, 2)))
        self.wires = []
        self.verifiers = {address: Verifier(self, address) for address in decoders + prefills}
        workers = self.verifiers | {"drafter:0": Drafter(rng)}
        options = GatewayOptions(
            model="toy",
            verifier_address=decoders,
            prefill_address=prefills,
            drafter_address=("drafter:0",),
            min_prefill_tokens=5,
            enable_prefix_caching=rng.random() < 0.9,
        )
        hello = Hello(protocol_version=PROTOCOL_VERSION)
        self.relays = [Relay(hello, options) for _ in range(rng.choice([1, 1, 2]))]
        self.wires += [
            Wire(self, link, workers[address])
            for relay in self.relays
            for group in relay.groups.values()
            for address, link in group.links.items()
        ]

    def advance(self):
        """A moment, in which each part may act or be delayed."""
        actions = [(wire.gateway_side, None) for wire in self.wires]
        actions += [(wire.worker_side, wire.worker) for wire in self.wires]
        actions += [(verifier.act, verifier) for verifier in self.verifiers.values()]
        for act, worker in self.rng.sample(actions, len(actions) * 3 // 4):
            if worker is None or worker.frozen_until <= self.now:
                act()
        self.now += 0.25
        for relay in self.relays:
            relay.tick(0.25)

    def disturb(self):
        wire = self.rng.choice(self.wires)
        fault = self.rng.choice(["cut", "freeze", "crash", "cache crash"])
        if fault == "freeze":
            wire.worker.frozen_until = self.now + self.rng.choice([2, 8, 15])
        elif fault == "cut" or isinstance(wire.worker, Drafter):
            wire.cut()
        else:
            wire.worker.crash(new_cache=fault == "cache crash")

    def is_idle(self):
        caches = [verifier.cache for verifier in self.verifiers.values()]
        return all(cache.blocks.free == cache.blocks.total for cache in caches) and not any(
            verifier.engine.heartbeat(None).heartbeat.other_sequences
            for verifier in self.verifiers.values()
        )
