"""A `grpc:` drafter behind our service. Its thread and its latency are the test's to play."""

import queue
from types import SimpleNamespace

import pytest

from draftmesh.drafting.engine import Engine
from draftmesh.drafting.function import FunctionProposer
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.proposers import remote
from draftmesh.drafting.tree import Tree
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Budget, Hello
from support.fakes import opening
from support.proposers import Driven

STEP = 0.05  # seconds: the verifier's pass, and the deadline


def right(tokens, count):
    return range(len(tokens), len(tokens) + count)


def nothing(tokens, count):
    return []


class Rounds:
    """Stands in for the clock and for both queues of the stream."""

    def __init__(self, monkeypatch, budget):
        self.now, self.budget, self.reply, self.streams = 0, budget, None, {}
        self.engine = Engine([FunctionProposer(lambda *given: self.guess(*given), "far")], 10**6)
        monkeypatch.setattr(remote, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(remote.RemoteProposer, "_keep_connected", lambda self: None)
        self.proposer = Driven(remote.RemoteProposer(Network(), "unix:unused", Hello(), 10**6))
        talk = self.proposer.proposer._conversation = remote._Conversation()
        talk.requests = talk.responses = self
        self.sequence = Sequence(opening([0]))
        self.proposer.open(self.sequence)

    def put(self, request):
        request.ClearField("timeout_ns")
        self.reply = (self.engine.round(self.streams, request), self.now + self.latency)

    def get(self, timeout):
        if timeout is not None and self.reply[1] > self.now + timeout:
            self.now += timeout
            raise queue.Empty
        self.now = max(self.now, self.reply[1])
        return self.reply

    def run(self, guess, latency, count):
        """Each round's wait, and its accepted tokens."""
        self.guess, self.latency, waits, accepted = guess, latency, [], []
        for _ in range(count):
            started, tokens = self.now, self.sequence.tokens
            drafts = self.proposer.propose({self.sequence: self.budget}, started + STEP)
            waits.append(self.now - started)
            accepted.append(sum(len(tree.path(right(tokens, 9))) for tree in drafts.values()))
            tokens += right(tokens, accepted[-1] + 1)
            self.now += STEP
        return waits, accepted


@pytest.fixture(params=[0, int(1e9 * STEP)], ids=["fixed", "auto"])
def rounds(request, monkeypatch):
    return Rounds(monkeypatch, Budget(tokens=4, token_ns=request.param))


@pytest.mark.parametrize("latency", [0.005, 0.03, 0.06, 0.2, 1e9])
def test_a_useless_slow_or_frozen_server_is_soon_not_waited_for(rounds, latency):
    waits, _ = rounds.run(nothing, latency, 200)
    assert sum(waits) < 0.04 * 200 * STEP and not any(waits[50:])


def test_it_is_waited_for_again_once_it_pays(rounds):
    rounds.run(nothing, 0.2, 100)
    waits, accepted = rounds.run(right, 0.02, 30)
    assert waits[-10:] == pytest.approx([0.02] * 10) and accepted[-10:] == [4] * 10


def test_a_late_draft_is_rerooted(rounds):
    waits, accepted = rounds.run(right, 0.07, 21)
    assert not any(waits[1:]) and sum(accepted) >= 10


def test_a_quick_server_that_seldom_has_a_draft_is_still_waited_for(rounds):
    rounds.run(nothing, 0.001, 300)
    assert rounds.run(right, 0.001, 1)[1] == [4]


def test_a_server_is_believed_only_as_far_as_its_estimates_have_held(monkeypatch):
    rounds = Rounds(monkeypatch, Budget(tokens=4, token_ns=int(1e9 * STEP)))

    def sure(proposer, asks, deadline):
        for sequence in (ask.sequence for ask in asks):
            proposer.set_tree(sequence, Tree(rounds.guess(sequence.tokens), [-1], [1], ["far"]))

    def believed(guess):
        rounds.run(guess, 0.001, 100)
        [tree] = rounds.proposer.propose({rounds.sequence: rounds.budget}, None).values()
        rounds.sequence.tokens.append(len(rounds.sequence.tokens))
        return tree.acceptance[0]

    monkeypatch.setattr(FunctionProposer, "prepare", sure)
    assert believed(lambda tokens: [0]) < 0.05
    assert believed(lambda tokens: [len(tokens)]) > 0.95
