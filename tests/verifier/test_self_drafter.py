"""The copy drafts on the target's own cache, and leaves no trace in it."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from draftmesh.drafting import model_proposer
from draftmesh.drafting.background import Background
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposer import Ask
from draftmesh.model.loading import LoadedModel
from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.common_pb2 import Budget
from draftmesh.v1.verifier_pb2 import VerifyRequest
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.fakes import opening
from support.families import HYBRIDS
from support.meshes import eventually
from support.verifiers import Verifier
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.proposers import self_copy
from verifier_svc.sequence import Sequence
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator

TEXT = random.Random(0).choices(range(3, VOCAB_SIZE), k=40)
ANSWER = 21


@pytest.fixture(scope="module", params=["llama", *HYBRIDS])
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("self"), **HYBRIDS.get(request.param, {}))


class Run:
    def __init__(self, model, tmp_path, lookups=()):
        flags = ["--block-size=8", "--draft-timeout=none", *(f"--drafter={n}" for n in lookups)]
        self.verifier = Verifier(model, tmp_path / "pool", *flags, drafter="self", rows=24)
        self.passes, self.widest, copy = 0, 0, self.verifier.target.companions["Copy"]
        policy, logits = DraftPolicy(None, "none", CostModel(1e6, 1e4)), copy.logits
        self._speculator = Speculator(policy, VOCAB_SIZE, self.verifier.proposers)

        def counted(*arguments):
            self.passes, self.widest = self.passes + 1, max(self.widest, len(arguments[0]))
            return logits(*arguments)

        copy.logits = counted

    def answer(self, **sampling):
        """Each sequence's tokens and logprobs, and how many nodes were drafted and accepted."""
        gateway, settings = Stream(None), {"max_tokens": ANSWER, "logprobs": 2} | sampling
        opens = [
            opening(TEXT[:length], length, temperature=length % 2, seed=1, **settings)
            for length in (1, 16, 37)
        ]
        for request in opens:
            request.no_drafter = True
        unread = [(gateway, VerifyRequest(opens=opens))]
        inbox = SimpleNamespace(
            receive=lambda _: [unread.pop()] if unread else [], peek=list, wake=None
        )
        engine = Engine(
            inbox,
            [self.verifier.scheduler],
            self.verifier.runner,
            self._speculator,
            Liveness(lambda: 0, 1e9, lambda: None),
            partial(Session, VOCAB_SIZE, 256),
        )
        answers, drafted, accepted = {each.sequence_id: [] for each in opens}, [], []
        while sum(map(len, answers.values())) < ANSWER * len(opens):
            engine.turn()
            while not gateway.outbox.empty():
                for update in gateway.outbox.get().updates:
                    answers[update.sequence_id] += zip(
                        update.token_ids, update.logprobs, strict=True
                    )
                    drafted += update.drafted_sources
                    accepted += update.accepted_sources
        return answers, drafted, accepted


def unrounded(checkpoint, settings):
    return LoadedModel(checkpoint, settings).model


def test_a_copy_that_is_not_rounded_is_always_accepted(model, tmp_path, monkeypatch):
    monkeypatch.setattr(self_copy, "rounded_copy", unrounded)
    run = Run(model, tmp_path)
    answers, drafted, accepted = run.answer(draft_tokens=4)
    assert drafted == accepted and accepted.count("self") >= 3 * 15
    assert answers == run.answer(draft_tokens=0)[0]


def test_the_target_goes_on_if_the_copy_fails_to_load(tmp_path, monkeypatch, caplog):
    def fail(checkpoint, settings):
        raise MemoryError("no room")

    monkeypatch.setattr(self_copy, "rounded_copy", fail)
    verifier = Verifier(write_checkpoint(tmp_path / "model"), tmp_path / "pool", drafter="self")
    eventually(
        lambda: not verifier.target.companions["Copy"].is_ready() and "no room" in caplog.text
    )


def test_each_of_several_ranks_has_its_copy_before_rank_0_can_ask_for_a_pass(monkeypatch):
    monkeypatch.setattr(self_copy, "rounded_copy", lambda *_: "the copy")
    target = SimpleNamespace(
        announce=None,
        checkpoint=None,
        settings=None,
        group=SimpleNamespace(size=2),
        kernels=SimpleNamespace(asynchronous=False),
        options=SimpleNamespace(draft_timeout="auto"),
        drafting_model=Background,
    )
    assert self_copy.Copy(target).is_ready()


def test_the_4_bit_copy_changes_no_bit_and_lookups_save_it_passes(model, tmp_path):
    run = Run(model, tmp_path, ["suffix", "recycle"])
    plain = run.answer(draft_tokens=0)[0]
    answers, _, accepted = run.answer(draft_tokens=5)
    assert answers == plain and "self" in accepted
    first, run.passes = run.passes, 0
    assert run.answer(draft_tokens=5)[0] == plain  # now the lookups know the answers
    assert run.passes < 0.7 * first
    assert run.answer()[0] == plain


def test_a_pass_has_a_bounded_number_of_rows(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model_proposer, "_MAX_ROWS", 12)
    run = Run(model, tmp_path, ["suffix"])
    first = run.answer(draft_tokens=5)[0]
    answers, _, accepted = run.answer(draft_tokens=5)
    assert answers == first and "self" in accepted and run.widest <= 12


def test_a_copy_that_was_slow_for_a_while_is_tried_again(tmp_path, monkeypatch):
    flags, clock = ["--draft-timeout=none"], SimpleNamespace(now=0, pass_ns=0)
    verifier = Verifier(write_checkpoint(tmp_path / "m"), tmp_path / "pool", *flags, drafter="self")
    monkeypatch.setattr(model_proposer, "time", SimpleNamespace(monotonic=lambda: clock.now / 1e9))
    proposer, copy = verifier.proposers[-1], verifier.target.companions["Copy"]
    verifier.scheduler.add(sequence := Sequence(opening([5]), stepped_ns=1))
    verifier.scheduler.plan()
    proposer.open(sequence)
    logits = copy.logits

    def timed(*arguments):
        clock.now += clock.pass_ns
        return logits(*arguments)

    def drafts(pass_ns):
        clock.pass_ns = pass_ns
        proposer.prepare([ask := Ask(sequence, Budget(tokens=1, token_ns=10**6), [proposer])], None)
        return bool(ask.draft())

    copy.logits = timed
    slow = [drafts(10**7) for _ in range(300)]
    assert slow[0] and sum(slow) < 15
    assert all([drafts(400_000) for _ in range(150)][-20:])
