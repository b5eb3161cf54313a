"""A running request to an embedding model or a reranker, and its results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftmesh.v1.gateway_pb2 import Usage
from gateway.errors import InvalidRequest, RequestError
from gateway.request.pooling import PoolingJob
from gateway.routing import Relay
from gateway.routing.steps import Steps
from gateway.routing.verifier_link import BASE
from gateway.telemetry import Call

_BATCHES_AHEAD = 2  # that a request has open, so that a verifier never waits for the next


@dataclass(frozen=True)
class Pooled:
    job: PoolingJob
    results: list[bytes]  # each opening's, as little-endian float32
    usage: Usage
    fingerprint: str

    def vectors(self) -> NDArray[np.float32]:
        return np.frombuffer(b"".join(self.results), "<f4").reshape(len(self.results), -1)

    def scores(self) -> list[float]:
        """Each document's. Cosines are summed in order, so that any processor gives their bits."""
        values = self.vectors()
        if queries := self.job.queries:
            products = values[:queries].astype(np.float64) * values[queries:]
            values = products.cumsum(1).astype(np.float32)
        scores: list[float] = values[:, -1].tolist()
        return scores

    def ranked(self, top_n: int) -> list[tuple[int, float]]:
        """Documents' indices and scores, best first. Ties go to the earlier. 0 gives all."""
        return sorted(enumerate(self.scores()), key=lambda each: -each[1])[: top_n or None]


async def pool(relay: Relay, job: PoolingJob, call: Call) -> Pooled:
    await relay.wait_at_gate(BASE)
    with relay.gate.using(fingerprint := relay.fingerprint(BASE)):
        results = await _results(relay, job, call, fingerprint)
    usage = Usage(prompt_tokens=call.counter.prompt_tokens, failovers=call.counter.routed.failovers)
    return Pooled(job, results, usage, fingerprint)


async def _results(relay: Relay, job: PoolingJob, call: Call, fingerprint: str) -> list[bytes]:
    """Opens texts as the verifiers get to them, so a large request does not fill the queue."""
    steps, counter = Steps(), call.counter
    results, opened = [b""] * len(job.openings), 0
    running: dict[int, int] = {}  # each text's index, by its sequence's id
    try:
        while running or opened < len(results):
            while opened < len(results) and len(running) < max(1, _BATCHES_AHEAD * relay.slots):
                opening, route = job.openings[opened], f"{call.id} {opened}".encode()
                opening.request_id, opening.traceparent = call.id, call.traceparent
                [sequence_id] = relay.open(opening, route, steps, counter.routed, fingerprint)
                running[sequence_id], opened = opened, opened + 1
                counter.prompt_tokens += len(opening.prompt_token_ids)
            for step in await steps.take(then_pause=0):
                if isinstance(step, RequestError):
                    raise step
                sequence_id, update, _ = step
                if update.refusal:
                    raise InvalidRequest(update.refusal)
                if update.finish_reason:
                    results[running.pop(sequence_id)] = update.pooled
    finally:
        for sequence_id in running:
            relay.close(sequence_id)
    return results
