"""A verifier's engine, turned by hand."""

from functools import partial
from types import SimpleNamespace

from draftmesh.drafting.cost_model import CostModel
from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.verifier_pb2 import VerifyRequest
from support.checkpoints import VOCAB_SIZE
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator

COST = partial(CostModel, 1e6, 1e4)


class Driver:
    """An engine with one gateway and no drafter service."""

    def __init__(
        self,
        scheduler,
        runner,
        proposers=(),
        stall_seconds=1e9,
        policy=None,
        max_length=256,
        vision=None,
        other_schedulers=(),
    ):
        self.gateway, self._unread = Stream(None), []
        policy = policy or DraftPolicy(4, "none", COST(), branches=2)
        self.speculator = Speculator(policy, VOCAB_SIZE, proposers)
        self.engine = Engine(
            SimpleNamespace(receive=self._receive, peek=list, wake=lambda: None),
            [scheduler, *other_schedulers],
            runner,
            self.speculator,
            Liveness(lambda: 0, stall_seconds, lambda: None),
            partial(Session, VOCAB_SIZE, max_length, vision),
        )

    def _receive(self, timeout):
        return [(self.gateway, self._unread.pop())] if self._unread else []

    def turn(self, *opens, closes=()):
        """Returns the updates."""
        for request in opens:
            request.no_drafter = True
        self._unread.append(VerifyRequest(opens=opens, closes=closes))
        self.engine.turn()
        outbox = self.gateway.outbox
        return [update for _ in range(outbox.qsize()) for update in outbox.get().updates]
