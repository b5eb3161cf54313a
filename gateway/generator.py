"""The one request path, which every frontend translates into. Its methods raise RequestError."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from draftmesh.v1 import gateway_pb2 as pb
from gateway.admission import AdmissionControl
from gateway.errors import invalid
from gateway.model_table import ModelTable, ServedModel
from gateway.preparers import Preparers
from gateway.request.job import Job, Jobs
from gateway.request.models import Models
from gateway.request.pooling import PoolingJob, PoolingJobs, PoolingRequest
from gateway.telemetry import Call
from gateway.tenants import cache_scope

Kept = TypeVar("Kept")
# From a request's bytes to the native requests, and what the frontend keeps to write its reply.
Translate = Callable[[bytes], tuple[list[pb.GenerateRequest], Kept]]
TranslatePooling = Callable[[bytes], tuple[PoolingRequest, Kept]]
_COPIES = 3  # of what a request keeps: its own, and two in events that repeat it


@dataclass(frozen=True)
class Texts:
    """What a task gets in a preparer: each model's text handling, by any of its names."""

    models: Models
    _jobs: Mapping[str, Jobs]

    def __getitem__(self, name: str) -> Jobs:
        model = self.models.model_of(name)
        image_input = self.models.image_inputs.get(model)
        return self._jobs[model].taking(image_input, has_verifier=model in self.models.contexts)

    def pooling(self, request: PoolingRequest) -> tuple[str, PoolingJobs]:
        """The model that it names, or else the first of the kind that it calls for."""
        able = {name: jobs for name, jobs in self._jobs.items() if isinstance(jobs, PoolingJobs)}
        scores = isinstance(request, pb.RerankRequest)
        usual = min(able, key=lambda name: able[name].spec.scores != scores, default="")
        if (name := self.models.model_of(request.model or usual)) not in able:
            remedy = "serve an embedding model or a reranker beside it"
            remedy = f"use {' or '.join(map(repr, able))}" if able else remedy
            raise invalid("model", f"{name!r} only generates; {remedy}")
        return name, able[name]


Task = Callable[[Texts, bytes], Kept]


def _with_texts(task: Task[Kept], models: Models, jobs: Mapping[str, Jobs], data: bytes) -> Kept:
    return task(Texts(models, jobs), data)


def _prepare(
    translate: Translate[Kept], tenant: str, texts: Texts, data: bytes
) -> tuple[str, list[Job], Kept]:
    requests, kept = translate(data)
    models, name = texts.models, requests[0].model
    for request in requests:
        request.model = models.adapter_of(name)
    jobs = texts[name].prepare(requests, models.max_model_len(name), tenant)
    return models.model_of(name), jobs, kept


def _prepare_pooling(
    translate: TranslatePooling[Kept], tenant: str, texts: Texts, data: bytes
) -> tuple[str, PoolingJob, Kept]:
    request, kept = translate(data)
    name, jobs = texts.pooling(request)
    return name, jobs.pool(request, texts.models.max_model_len(name), cache_scope(tenant, "")), kept


class Generator:
    def __init__(self, table: ModelTable, admission: AdmissionControl) -> None:
        self.table = table
        self.http_port = 0  # set once the gateway listens
        self._preparers = Preparers[Mapping[str, Jobs]]({each.name: each.jobs for each in table})
        self._admission = admission

    def model_info(self, name: str = "") -> pb.GetModelInfoResponse:
        model = self.table[name]
        verifier = model.relay.verifier_hello()
        return pb.GetModelInfoResponse(
            name=model.name,
            max_model_len=verifier.max_model_len,
            vocab_size=model.vocabulary.size,
            has_chat_template=model.chat_template is not None,
            fingerprint=verifier.model_fingerprint,
            adapters=model.relay.adapters(),
            http_port=self.http_port,
            models=[each.name for each in self.table],
            resources=verifier.resources,
            takes_images=bool(verifier.image_input.fit),
        )

    async def run(self, task: Task[Kept], data: bytes, call: Call) -> Kept:
        """Calls `task` in a preparer."""
        return (await self._run_sized(task, data, call))[0]

    async def prepare(
        self, translate: Translate[Kept], data: bytes, call: Call
    ) -> tuple[ServedModel, list[Job], Kept]:
        """Refuses all that can be refused, and starts nothing. `translate` runs in a preparer."""
        started, task = time.monotonic_ns(), partial(_prepare, translate, call.tenant)
        (name, jobs, kept), size = await self._run_sized(task, data, call)
        model, n = self.table[name], jobs[0].opening.sampling.n
        further_answers = sum(job.opening.ByteSize() for job in jobs) * (n - 1) if n > 1 else 0
        self._admission.start(call, model, len(jobs) * n, _COPIES * size + further_answers)
        for job in jobs:
            job.opening.request_id, job.opening.traceparent = call.id, call.traceparent
        call.tokenized(started)
        return model, jobs, kept

    async def prepare_pooling(
        self, translate: TranslatePooling[Kept], data: bytes, call: Call
    ) -> tuple[ServedModel, PoolingJob, Kept]:
        """As `prepare`, for a request to embed or to rerank."""
        started, task = time.monotonic_ns(), partial(_prepare_pooling, translate, call.tenant)
        (name, job, kept), size = await self._run_sized(task, data, call)
        model = self.table[name]
        self._admission.start(call, model, len(job.openings), _COPIES * (size + job.result_bytes))
        call.tokenized(started)
        return model, job, kept

    async def _run_sized(self, task: Task[Kept], data: bytes, call: Call) -> tuple[Kept, int]:
        with_texts = partial(_with_texts, task, self.table.names())
        return await self._preparers.run_sized(with_texts, data, call.tenant)
