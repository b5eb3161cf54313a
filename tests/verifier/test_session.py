import pytest

from draftmesh.drafting.cost_model import CostModel
from draftmesh.v1.common_pb2 import Budget, Draft
from draftmesh.v1.verifier_pb2 import Update
from support.fakes import opening
from verifier_svc.session import OtherWeights, Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator

GOOD = {
    "sequence_id": 1,
    "length": 3,
    "token_ids": [4, 5],
    "parents": [-1, 0],
    "acceptance": [0.9, 0.5],
    "sources": ["model", "model"],
}


class Asked(Session):
    """A gateway's stream, whose drafter has been asked for its one sequence."""

    def __init__(self, budget):
        super().__init__(vocab_size=10, max_length=200)
        policy = DraftPolicy(None, 0, CostModel(1, 1))
        policy.budget = lambda sequence: budget
        self.speculator = Speculator(policy, vocab_size=10)
        self.drafter, request = self.speculator.new_drafter(), opening([1, 2])
        request.generated_token_ids.append(3)
        self.speculator.open(self.open(request), self.drafter, Update())
        self.due = self.speculator._due

    def accept(self, draft):
        self.speculator.receive(self.drafter, self.sequences.get(draft.sequence_id), draft)

    def stop_waiting(self):
        self.speculator.await_drafts(lambda timeout: None)
        return self.drafter.misses


@pytest.fixture
def session():
    return Asked(Budget(tokens=2))


def draft_of(session):
    session.speculator.compose()
    return session.sequences[1].draft


def test_a_sequence_gets_only_the_version_of_its_adapter_that_it_started_with():
    session, request = Session(10, 200), opening([1, 2, 3])
    session.serve("model", {"b": "new", "a": "same"})
    for name, fingerprint in [("b", "old"), ("b", ""), ("", "new"), ("c", "new")]:
        request.adapter, request.adapter_fingerprint = name, fingerprint
        with pytest.raises(ValueError, match="adapter"):
            session.open(request)
    request.adapter, request.adapter_fingerprint = "a", "same"
    assert session.open(request).adapter == 1
    session.serve("model", {"a": "same"})
    assert session.sequences[request.sequence_id].adapter == 0


def test_a_sequence_for_other_weights_is_refused():
    session, request = Session(10, 200), opening([1, 2, 3])
    session.serve("new", {})
    request.model_fingerprint = "old"
    with pytest.raises(OtherWeights):
        session.open(request)


def test_a_draft_is_taken_once(session):
    session.accept(Draft(**GOOD))
    session.accept(Draft(**GOOD | {"token_ids": [6, 7]}))
    assert draft_of(session).tokens == [4, 5]
    assert not session.due()


@pytest.mark.parametrize(
    "fault",
    [
        {"length": 2},
        {"sequence_id": 2},
        {"parents": [1, 0]},
        {"parents": [-2, 0]},
        {"parents": [-1]},
        {"token_ids": [4, 10]},
        {"token_ids": [-1, 5]},
        {"sources": ["model", "x" * 65]},
        {"acceptance": [float("nan"), 0.5]},
        {"length": 4},
        {
            "token_ids": [1] * 99,
            "parents": [-1] * 99,
            "acceptance": [1] * 99,
            "sources": ["x"] * 99,
        },
    ],
    ids=str,
)
def test_a_stale_or_malformed_draft_is_dropped(session, fault):
    session.accept(Draft(**GOOD | fault))
    assert len(draft_of(session)) == 0


def test_a_late_draft_is_rerooted_and_counts_until_its_successor_comes(session):
    session.accept(Draft(**GOOD | {"length": 2, "token_ids": [3, 8]}))
    assert draft_of(session).tokens == [8] and session.due()
    session.accept(Draft(**GOOD))
    assert draft_of(session).tokens == [4, 5] and not session.due()


@pytest.mark.parametrize(
    "request_",
    [
        opening([1]),
        opening([], 2),
        opening([10], 2),
        opening([1], 2, max_tokens=0),
        opening([1], 2, max_tokens=200),
        opening([1], 2, temperature=-1),
        opening([1], 2, logprobs=11),
    ],
)
def test_a_sequence_that_cannot_be_served_is_refused(session, request_):
    with pytest.raises(ValueError, match=r"must|in use"):
        session.open(request_)
    assert list(session.sequences) == [1]


def test_nodes_that_do_not_pay_are_cut():
    session = Asked(Budget(tokens=2, min_acceptance=[0.5, 0.5], token_ns=1))
    session.accept(Draft(**GOOD))
    assert draft_of(session).tokens == [4]


def test_no_step_waits_for_the_draft_of_a_sequence_in_transit_and_none_drops_it(session):
    session.sequences[1].in_transit = True
    assert not session.due() and session.stop_waiting() == 0
    session.accept(Draft(**GOOD))
    assert draft_of(session).tokens == [4, 5]


def test_a_fixed_budget_takes_a_whole_draft_that_has_no_estimates(session):
    session.accept(Draft(**GOOD | {"acceptance": [0, 0]}))
    assert draft_of(session).tokens == [4, 5]
