"""The real engine and policy, on a clock that only the toy model's passes and waits advance."""

import heapq
import itertools
import random
import time
from functools import partial

import pytest

from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposers.lookups.proposer import Lookups
from draftmesh.drafting.tree import Tree
from draftmesh.runtime.telemetry.metrics import REGISTRY
from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.verifier_pb2 import VerifyRequest
from support import toy
from support.fakes import local_pool, opening
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.scheduler import Scheduler
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator

MS = 10**6
PASS = CostModel(20 * MS, 1.5 * MS)
TOKENS = 100


def drafter(right, ms):
    """Makes sure chains of three, whose tokens are right with that probability."""
    rng = random.Random(0)

    def draft(request, tokens):
        tree = Tree()
        for token in toy.continuation(request, tokens, 3) if right is not None else ():
            tree.add(len(tree) - 1, token if rng.random() < right else toy.POISON, 0.9, "toy")
        return tree, rng.uniform(*ms) * MS

    return draft


class Mesh:
    def __init__(self, monkeypatch, draft=None, draft_tokens=None, lookups=None):
        self.now, self.draft, self.asks, self.accepted = 0, draft, 0, 0
        self._gateway, self._unread, self._ids = Stream(None), [], itertools.count(1)
        self.open, self.times = {}, {}
        monkeypatch.setattr(time, "monotonic_ns", lambda: int(self.now))
        runner = toy.Runner({})
        compute = runner.execute

        def execute(chunks):
            self.now += PASS.ns(sum(chunk.rows for chunk in chunks))
            self.now += self.attention_ns * sum(chunk.rows * chunk.start for chunk in chunks)
            return compute(chunks)

        runner.execute = execute
        policy = DraftPolicy(draft_tokens, "auto", PASS.scaled(1))
        self._engine = Engine(
            self,
            [Scheduler(local_pool(2048, toy.BLOCK_SIZE), 64, 256)],
            runner,
            Speculator(policy, toy.VOCAB_SIZE, [lookups] if lookups else []),
            Liveness(lambda: 0, 1e9, lambda: None),
            partial(Session, toy.VOCAB_SIZE, 1024),
        )

    peek, wake, attention_ns, seed = list, None, 0, None

    def receive(self, timeout):
        arrival = self._unread[0][0] if self._unread else float("inf")
        self.now = max(self.now, min(arrival, self.now + timeout * 1e9) + bool(timeout))
        arrived = []
        while self._unread and self._unread[0][0] <= self.now:
            arrived.append((self._gateway, heapq.heappop(self._unread)[2]))
        return arrived

    def send(self, delay, **fields):
        heapq.heappush(self._unread, (self.now + delay, next(self._ids), VerifyRequest(**fields)))

    def start(self, prompt, tokens=TOKENS):
        number = next(self._ids)
        request = opening(prompt, number, tokens, seed=self.seed or number)
        request.no_drafter = self.draft is None
        self.open[number], self.times[number] = (request, [*prompt]), []
        self.send(0, opens=[request])
        return number

    def turn(self):
        self._engine.turn()
        while not self._gateway.outbox.empty():
            for update in self._gateway.outbox.get().updates:
                request, tokens = self.open[update.sequence_id]
                tokens += update.token_ids
                self.times[update.sequence_id].append(self.now)
                self.accepted += len(update.accepted_sources)
                if update.finish_reason:
                    del self.open[update.sequence_id]
                elif update.budget.tokens:
                    self.asks += 1
                    tree, delay = self.draft(request, tokens)
                    self.send(delay, drafts=[tree.to_draft(update.sequence_id, len(tokens))])

    def token_ns(self, answers=10, streams=1):
        started = self.now
        for _ in range(answers):
            for _ in range(streams):
                self.start([1])
            while self.open:
                self.turn()
        return (self.now - started) / (answers * streams * TOKENS)


@pytest.mark.parametrize(
    "draft",
    [drafter(None, (0, 30)), drafter(0, (2, 3)), drafter(0.9, (200, 300)), drafter(1, (1e9, 1e9))],
    ids=["empty", "wrong", "slow", "frozen"],
)
def test_a_drafter_that_does_not_pay_costs_little_and_is_probed(monkeypatch, draft):
    mesh = Mesh(monkeypatch, draft)
    assert mesh.token_ns() < 1.03 * PASS.ns(1)
    before = mesh.asks
    mesh.token_ns()
    assert 3 < mesh.asks - before < 500


def test_a_sure_but_wrong_drafter_pays_for_the_lookups_that_it_crowds_out(monkeypatch):
    def wrong(request, tokens):
        return Tree([toy.POISON], [-1], [1], ["toy"]), 0.1 * MS

    def token_ns(draft):
        mesh = Mesh(monkeypatch, draft, lookups=Lookups(["suffix"], None, lambda _: b" word"))
        mesh.seed = 1  # so that the answers repeat
        mesh.token_ns(5)
        return mesh.token_ns(30)

    assert token_ns(wrong) < 1.05 * token_ns(None) < 0.3 * PASS.ns(1)


def test_a_drafter_that_starts_to_pay_is_taken_back_and_its_gain_is_counted(monkeypatch):
    def total(kind):
        name = f"draftmesh_draft_{kind}_seconds_total"
        return REGISTRY.get_sample_value(name, {"source": "toy"}) or 0

    mesh = Mesh(monkeypatch, drafter(None, (10, 20)))
    mesh.token_ns()
    mesh.draft, saved, spent = drafter(0.9, (4, 6)), total("saved"), total("spent")
    mesh.token_ns(3)
    assert mesh.token_ns() < 0.42 * PASS.ns(1)
    assert total("saved") - saved > 2 * (total("spent") - spent) > 0


@pytest.mark.parametrize("streams", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("right", [0.3, 0.9])
def test_no_number_of_streams_is_slower_than_plain(monkeypatch, streams, right):
    mesh = Mesh(monkeypatch, drafter(right, (4, 6)))
    mesh.token_ns(1, streams)  # spends the account's opening credit
    assert mesh.token_ns(max(2, 16 // streams), streams) < PASS.ns(streams) / streams / 0.98


def test_a_fixed_budget_keeps_asking_but_stops_waiting_for_a_frozen_drafter(monkeypatch):
    mesh = Mesh(monkeypatch, drafter(1, (1e9, 1e9)), draft_tokens=3)
    assert mesh.token_ns(1) < 1.03 * PASS.ns(1) and mesh.asks == TOKENS - 2


def test_late_drafts_are_rerooted(monkeypatch):
    mesh = Mesh(monkeypatch, drafter(1, (30, 35)), draft_tokens=3)
    mesh.token_ns(1)
    assert mesh.accepted > TOKENS / 4


def test_a_long_prompt_leaves_a_stream_short_gaps_and_alone_gets_whole_chunks(monkeypatch):
    mesh, prompt = Mesh(monkeypatch), [1, 2, 3] * 200
    mesh.attention_ns, stream = 2000, mesh.start([1], 50)
    mesh.turn()
    beside = mesh.start(prompt, 1)
    while mesh.open:
        mesh.turn()
    times = mesh.times[stream]
    assert mesh.times[beside][0] < times[-1]
    assert max(b - a for a, b in itertools.pairwise(times)) < 3.5 * PASS.ns(1)
    alone = mesh.start([4, *prompt], 1)
    for _ in range(3):
        mesh.turn()
    assert mesh.times[alone]
