import pytest

from draftmesh.v1.common_pb2 import Budget, Draft
from support.fakes import opening
from verifier_svc.session import Session

GOOD = {
    "sequence_id": 1,
    "length": 3,
    "token_ids": [4, 5],
    "parents": [-1, 0],
    "acceptance": [0.9, 0.5],
    "sources": ["model", "model"],
}


@pytest.fixture
def session():
    session = Session(vocab_size=10, max_length=200)
    session.open(opening([1, 2, 3]))
    session.ask(1, Budget(tokens=2))
    return session


def test_a_sequence_gets_only_the_version_of_its_adapter_that_it_started_with():
    session, request = Session(10, 200, {"b": "new", "a": "same"}), opening([1, 2, 3])
    for name, fingerprint in [("b", "old"), ("b", ""), ("", "new"), ("c", "new")]:
        request.adapter, request.adapter_fingerprint = name, fingerprint
        with pytest.raises(ValueError, match="adapter"):
            session.open(request)
    request.adapter, request.adapter_fingerprint = "a", "same"
    assert session.open(request).adapter == 1


def test_a_draft_is_taken_once(session):
    session.accept(Draft(**GOOD))
    session.accept(Draft(**GOOD | {"token_ids": [6, 7]}))
    assert session.sequences[1].draft.tokens == [4, 5]
    assert not session.awaited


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
        {"token_ids": [1] * 3, "parents": [-1] * 3, "acceptance": [1] * 3, "sources": ["x"] * 3},
    ],
    ids=str,
)
def test_a_stale_or_malformed_draft_is_dropped(session, fault):
    session.accept(Draft(**GOOD | fault))
    assert len(session.sequences[1].draft) == 0


def test_a_stream_that_misses_twice_is_not_awaited_until_it_answers(session):
    for _ in range(2):
        assert session.awaited
        session.stop_waiting()
        session.ask(1, Budget(tokens=2))
    assert not session.awaited
    session.accept(Draft(**GOOD | {"length": 1}))
    assert session.awaited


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


def test_nodes_that_do_not_pay_are_cut(session):
    session.ask(1, Budget(tokens=2, min_acceptance=[0.5, 0.5], token_ns=1))
    session.accept(Draft(**GOOD))
    assert session.sequences[1].draft.tokens == [4]


def test_no_step_waits_for_the_draft_of_a_sequence_in_transit_and_none_drops_it(session):
    session.sequences[1].in_transit = True
    assert not session.awaited and session.stop_waiting() == 0
    session.accept(Draft(**GOOD))
    assert session.sequences[1].draft.tokens == [4, 5]
