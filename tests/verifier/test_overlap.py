from functools import partial
from types import SimpleNamespace

import pytest

from draftmesh.drafting.cost_model import CostModel
from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.common_pb2 import Draft
from draftmesh.v1.verifier_pb2 import VerifyRequest
from support import toy
from support.fakes import local_pool, opening
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.scheduler import Scheduler
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator


@pytest.mark.parametrize(
    ("overlap", "halves"), [(False, [[1, 2, 3, 4]] * 4), (True, [[3, 4], [1, 2]] * 2)]
)
def test_one_half_is_verified_while_the_other_is_drafted_for(overlap, halves):
    """The drafter answers the oldest ask, and only while the verifier waits for it."""
    gateway, lengths, asked, steps = Stream(None), dict.fromkeys(range(1, 5), 1), [], []
    unread = [VerifyRequest(opens=[opening([1], n, max_tokens=30) for n in lengths])]

    def receive(timeout):
        if not unread and timeout is None:
            drafts = [Draft(sequence_id=n, length=lengths[n]) for n in asked.pop(0)]
            unread.append(VerifyRequest(drafts=drafts))
        return [(gateway, unread.pop())] if unread else []

    engine = Engine(
        SimpleNamespace(receive=receive, peek=list, wake=None),
        [Scheduler(local_pool(64, toy.BLOCK_SIZE), 8, 64)],
        toy.Runner({}),
        Speculator(DraftPolicy(2, "none", CostModel(1, 1)), toy.VOCAB_SIZE, overlap=overlap),
        Liveness(lambda: 0, 1e9, lambda: None),
        partial(Session, toy.VOCAB_SIZE, 64),
    )
    in_flight = []
    for _ in range(6):
        engine.turn()
        in_flight.append(len(asked))
        updates = gateway.outbox.get_nowait().updates
        assert not any(update.draft_late for update in updates)
        for update in updates:
            lengths[update.sequence_id] += len(update.token_ids)
        asked.append([update.sequence_id for update in updates])
        steps.append(asked[-1])
    assert steps[1:5] == halves and in_flight[2:] == [overlap] * 4
