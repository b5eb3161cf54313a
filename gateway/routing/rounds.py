"""Splits the time between two steps of a verifier into stages that add up to it."""

import time

from draftmesh.runtime.telemetry import metrics
from draftmesh.v1.verifier_pb2 import VerifyResponse

_ROUND = metrics.histogram("draftmesh_round_seconds", "From step to step, by the gateway's clock.")
_STAGE = metrics.histogram("draftmesh_stage_seconds", "A round's parts.", "stage")
_NAMES = "draft drafter_transport verifier_transport waiting plan execute commit local_draft"
_STAGES = [_STAGE.labels(name) for name in _NAMES.split()]


class Rounds:
    """Only durations are compared between hosts, never their clocks."""

    def __init__(self) -> None:
        self._began = time.monotonic_ns()
        self._awaited = False
        self._draft_ns = self._answered_ns = 0  # `_answered_ns` counts from the round's start

    def asked(self) -> None:
        self._awaited = True

    def drafted(self, draft_ns: int) -> None:
        self._awaited = False
        self._draft_ns = max(self._draft_ns, draft_ns)
        self._answered_ns = time.monotonic_ns() - self._began

    def stepped(self, step: VerifyResponse) -> None:
        timings, now = step.timings, time.monotonic_ns()
        if not timings.execute_ns:  # a reply to an Open
            return
        # Skip a step that gave only first tokens: no draft round of this gateway preceded it.
        if any(update.token_ids and not update.HasField("admission") for update in step.updates):
            wait = timings.draft_wait_ns
            answered = wait if self._awaited else min(wait, self._answered_ns)
            draft = wait if self._awaited else min(answered, self._draft_ns)
            relayed = wait - answered if answered else 0  # or it waited for other gateways
            waiting = timings.waiting_ns + wait - answered - relayed
            step_ns = (timings.plan_ns, timings.execute_ns, timings.commit_ns, timings.head_ns)
            for stage, ns in zip(
                _STAGES, (draft, answered - draft, relayed, waiting, *step_ns), strict=True
            ):
                stage.observe(ns / 1e9)
            _ROUND.observe((now - self._began) / 1e9)
        self._began, self._awaited, self._draft_ns, self._answered_ns = now, False, 0, 0
