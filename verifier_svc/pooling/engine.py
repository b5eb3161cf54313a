"""The loop of a verifier that pools: receive, take a batch, compute it, reply."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from draftmesh.model.pooling import PoolingModel
from draftmesh.runtime.limits import check_token_ids
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.v1.common_pb2 import FinishReason, Open
from draftmesh.v1.verifier_pb2 import Admission, Heartbeat, Update, VerifyRequest, VerifyResponse
from verifier_svc import telemetry
from verifier_svc.liveness import Liveness
from verifier_svc.pooling.queue import Gateway, Text, TextQueue

_IDLE_SECONDS = 0.1  # polling interval for SIGTERM


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_length: int  # of a text, in tokens
    max_rows: int  # of a batch of several texts, and of a piece of a longer text
    max_texts: int  # of a batch


class PoolingEngine:
    def __init__(
        self,
        inbox: Inbox[VerifyRequest, VerifyResponse],
        model: PoolingModel,
        limits: Limits,
        liveness: Liveness,
    ) -> None:
        self._inbox, self._model, self._limits, self._liveness = inbox, model, limits, liveness
        self._open: dict[Gateway, dict[int, Text]] = {}  # by sequence id
        self._queue = TextQueue()
        self._running: list[Text] = []

    def run(self, drain_seconds: float) -> None:
        """Until SIGTERM, then until no text waits or `drain_seconds` have passed."""
        while (terminated := self._liveness.terminated()) is None or (
            self._queue and time.monotonic() < terminated + drain_seconds
        ):
            self.turn()

    def turn(self) -> None:
        """Computes a batch, or else waits a little for work."""
        self._liveness.working = bool(self._queue)
        self._receive(0 if self._queue else _IDLE_SECONDS)
        self._running = self._queue.take(self._limits.max_rows, self._limits.max_texts)
        if self._running:
            self._liveness.working = True
            self._compute(self._running)
            self._running = []

    def counts(self) -> dict[str, int]:
        """Of texts, for any thread."""
        running, texts = len(self._running), sum(map(len, list(self._open.values())))
        return {"running": running, "waiting": max(0, texts - running)}

    def heartbeat(self, gateway: Gateway) -> VerifyResponse:
        """Called from the gateway's own thread."""
        others = (texts for owner, texts in list(self._open.items()) if owner is not gateway)
        running = sum(text.gateway is gateway for text in self._running)
        heartbeat = Heartbeat(
            other_sequences=sum(map(len, others)),
            draining=self._liveness.terminated() is not None,
            stalled=self._liveness.stalled(),
            waiting_sequences=max(0, len(self._open.get(gateway, ())) - running),
        )
        return VerifyResponse(heartbeat=heartbeat)

    def _compute(self, batch: list[Text]) -> None:
        if batch[0].request.alone:
            self._send([(batch[0], Update(trial_begun=True))])
        started_ns = time.monotonic_ns()
        results = self._model.results([text.request for text in batch], self._limits.max_rows)
        updates = []
        for text, result in zip(batch, results, strict=True):
            update = Update(refusal="the model's result for a text is not finite")
            if result.isfinite().all():
                update = Update(
                    pooled=result.cpu().numpy().astype("<f4").tobytes(),
                    admission=Admission(),
                    finish_reason=FinishReason.FINISH_REASON_STOP,
                )
            updates.append((text, update))
            del self._open[text.gateway][text.request.sequence_id]
        rows = sum(text.rows for text in batch)
        telemetry.record_batch(rows, [text.queued_ns for text in batch], started_ns)
        self._send(updates)

    def _receive(self, timeout: float) -> None:
        for gateway, message in self._inbox.receive(timeout):
            texts = self._open.setdefault(gateway, {})
            if message is None:
                message = VerifyRequest(closes=self._open.pop(gateway))
            for sequence_id in message.closes:
                if text := texts.pop(sequence_id, None):
                    self._queue.discard(text)
            refusals = []
            for request in message.opens:
                text = Text(request, gateway, time.monotonic_ns())
                try:
                    self._check(request, texts)
                except ValueError as error:
                    refusals.append((text, Update(refusal=str(error))))
                else:
                    texts[request.sequence_id] = text
                    self._queue.add(text)
            self._send(refusals)

    def _check(self, request: Open, texts: dict[int, Text]) -> None:
        pooling, length = request.pooling, len(request.prompt_token_ids)
        if not request.HasField("pooling") or request.adapter:
            raise ValueError("this verifier only pools; give all services the same --convert")
        if request.sequence_id in texts:
            raise ValueError("the sequence id is in use")
        if not 0 < length <= self._limits.max_length:
            raise ValueError(f"a text must have from 1 to {self._limits.max_length} tokens")
        check_token_ids("prompt_token_ids", request.prompt_token_ids, self._limits.vocab_size)
        if not all(0 <= at < length for at in (pooling.second_segment, pooling.skipped_tokens)):
            raise ValueError("second_segment and skipped_tokens must lie within the text")
        if not 0 <= pooling.dimensions <= self._model.spec.size:
            raise ValueError(f"dimensions must be {self._model.spec.size} at most")

    def _send(self, updates: Iterable[tuple[Text, Update]]) -> None:
        responses: dict[Gateway, VerifyResponse] = defaultdict(VerifyResponse)
        for text, update in updates:
            update.sequence_id = text.request.sequence_id
            responses[text.gateway].updates.append(update)
        for gateway, response in responses.items():
            gateway.send(response)
