"""The one request path, which every frontend translates into. Its methods raise RequestError."""

import pickle
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1 import gateway_pb2 as pb
from gateway.admission import AdmissionControl
from gateway.chat_formats.markup import MARKERS
from gateway.preparers import Preparers
from gateway.request.job import Job, Jobs
from gateway.request.models import Models
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from gateway.responses import Responses
from gateway.routing import Relay
from gateway.telemetry import Call

Kept = TypeVar("Kept")
# From a request's bytes to the native requests, and what the frontend keeps to write its reply.
Translate = Callable[[bytes], tuple[list[pb.GenerateRequest], Kept]]
_COPIES = 3  # of what a request keeps: its own, and two in events that repeat it


def _prepare(
    translate: Translate[Kept],
    max_model_len: int,
    models: Models,
    tenant: str,
    jobs: Jobs,
    data: bytes,
) -> tuple[list[Job], Kept, int]:
    """Also estimates the bytes that the gateway holds while the request runs."""
    requests, kept = translate(data)
    for request in requests:
        request.model = models.adapter_of(request.model)
    prepared = jobs.prepare(requests, max_model_len, tenant)
    further_answers = sum(job.opening.ByteSize() * (job.opening.sampling.n - 1) for job in prepared)
    return prepared, kept, _COPIES * len(pickle.dumps((prepared, kept))) + further_answers


class Generator:
    def __init__(
        self,
        names: tuple[str, ...],
        vocabulary: Vocabulary,
        prompts: Prompts,
        rules: SamplingRules,
        relay: Relay,
        admission: AdmissionControl,
    ) -> None:
        self.name, self._names = names[0], names
        self.vocabulary = vocabulary
        self.http_port = 0  # set once the gateway listens
        self.token_bytes = TokenBytes(vocabulary.tokenizer, MARKERS)
        self.preparers = Preparers(Jobs(vocabulary, prompts, rules))
        self._has_chat_template = prompts.has_chat_template
        self._relay = relay
        self._admission = admission

    def model_info(self) -> pb.GetModelInfoResponse:
        verifier = self._relay.verifier_hello()
        return pb.GetModelInfoResponse(
            name=self.name,
            max_model_len=verifier.max_model_len,
            vocab_size=self.vocabulary.size,
            has_chat_template=self._has_chat_template,
            fingerprint=verifier.model_fingerprint,
            adapters=self._relay.adapters(),
            http_port=self.http_port,
        )

    def models(self) -> Models:
        """Adapters come and go with the verifiers that have them."""
        return Models(self._names, self._relay.adapter_names())

    def name_for(self, jobs: list[Job]) -> str:
        """The model that a reply names."""
        return jobs[0].opening.adapter or self.name

    async def prepare(
        self, translate: Translate[Kept], data: bytes, call: Call
    ) -> tuple[list[Job], Kept]:
        """Refuses all that can be refused, and starts nothing. `translate` runs in a preparer."""
        started, max_model_len = time.monotonic_ns(), self._relay.verifier_hello().max_model_len
        task = partial(_prepare, translate, max_model_len, self.models(), call.tenant)
        jobs, kept, kept_bytes = await self.preparers.run(task, data, call.tenant)
        self._admission.start(call, sum(job.opening.sampling.n for job in jobs), kept_bytes)
        for job in jobs:
            job.opening.request_id, job.opening.traceparent = call.id, call.traceparent
        call.tokenized(started)
        return jobs, kept

    @asynccontextmanager
    async def answering(self, jobs: list[Job], call: Call) -> AsyncIterator[Responses]:
        """Starts the jobs' answers. Leaving the block stops the work."""
        with closing(Responses(self._relay, jobs, call)) as responses:
            await responses.open(self.token_bytes)
            yield responses
