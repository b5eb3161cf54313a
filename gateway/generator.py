"""The one request path, which every frontend translates into. Its methods raise RequestError."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1 import gateway_pb2 as pb
from gateway.answer import Answer
from gateway.chat_formats.markup import MARKERS
from gateway.errors import RequestError
from gateway.preparers import Preparers
from gateway.prompt_scores import PromptScores
from gateway.request.job import Job, Jobs
from gateway.request.models import Models
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from gateway.routing import Relay
from gateway.routing.steps import Step, Steps
from gateway.telemetry import Call

Kept = TypeVar("Kept")
# From a request's bytes to the native requests, and what the frontend keeps to write its reply.
Translate = Callable[[bytes], tuple[list[pb.GenerateRequest], Kept]]
# A message costs several times what a token does. When tokens come faster than this, all answers
# together, a message carries more of them.
_MESSAGES_PER_SECOND = 1000
_MAX_GAP_SECONDS = 0.1
_TURN_SECONDS = 0.002


class _Turn:
    """Has a request with a backlog let the others run now and then."""

    def __init__(self) -> None:
        self._started = time.monotonic()

    async def share(self) -> None:
        if time.monotonic() > self._started + _TURN_SECONDS:
            await asyncio.sleep(0)
            self._started = time.monotonic()


def _prepare(
    translate: Translate[Kept], max_model_len: int, models: Models, jobs: Jobs, data: bytes
) -> tuple[list[Job], Kept]:
    requests, kept = translate(data)
    for request in requests:
        request.model = models.adapter_of(request.model)
    return jobs.prepare(requests, max_model_len), kept


class Generator:
    def __init__(
        self,
        names: tuple[str, ...],
        vocabulary: Vocabulary,
        prompts: Prompts,
        rules: SamplingRules,
        relay: Relay,
    ) -> None:
        self.name, self._names = names[0], names
        self.vocabulary = vocabulary
        self.token_bytes = TokenBytes(vocabulary.tokenizer, MARKERS)
        self.preparers = Preparers(Jobs(vocabulary, prompts, rules))
        self._has_chat_template = prompts.has_chat_template
        self._relay = relay

    def model_info(self) -> pb.GetModelInfoResponse:
        verifier = self._relay.verifier_hello()
        return pb.GetModelInfoResponse(
            name=self.name,
            max_model_len=verifier.max_model_len,
            vocab_size=self.vocabulary.size,
            has_chat_template=self._has_chat_template,
            fingerprint=verifier.model_fingerprint,
            adapters=self._relay.adapters(),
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
        task = partial(_prepare, translate, max_model_len, self.models())
        jobs, kept = await self.preparers.run(task, data)
        for job in jobs:
            job.opening.request_id, job.opening.traceparent = call.id, call.traceparent
        call.tokenized(started)
        return jobs, kept

    @asynccontextmanager
    async def answering(
        self, jobs: list[Job], call: Call, steps: Steps | None = None
    ) -> AsyncIterator[AsyncIterator[pb.GenerateResponse]]:
        """Starts the jobs' answers, numbered through. Leaving the block stops the work.

        An error that is put into `steps` is raised in place of further responses.
        """
        self._relay.require_room(self._relay.load)
        steps, counter = steps or Steps(), call.counter
        answers: dict[int, Answer] = {}  # the unfinished ones, by sequence id
        try:
            turn = _Turn()
            for job in jobs:  # there may be thousands
                if answers:
                    await turn.share()
                for sequence_id in self._relay.open(job.opening, job.prefix, steps, counter.routed):
                    answers[sequence_id] = Answer(job, len(answers), self.token_bytes, counter)
                counter.prompt_tokens += len(job.opening.prompt_token_ids)
            counter.answers = len(answers)
            sampling = jobs[0].opening.sampling
            shared = sampling.n > 1 and sampling.HasField("prompt_logprobs")
            yield self._responses(
                steps, answers, PromptScores(sampling.n) if shared else None, call
            )
        finally:
            for sequence_id in answers:
                self._relay.close(sequence_id)

    async def _responses(
        self, steps: Steps, answers: dict[int, Answer], scores: PromptScores | None, call: Call
    ) -> AsyncIterator[pb.GenerateResponse]:
        unfinished = len(answers)
        while answers:
            gap = min(_MAX_GAP_SECONDS, self._relay.load / _MESSAGES_PER_SECOND)
            responses = self._apply(await steps.take(then_pause=gap), answers)
            call.progressed()
            turn = _Turn()
            for response in scores.share(responses) if scores else responses:
                unfinished -= bool(response.finish_reason)
                if not unfinished:
                    response.usage.CopyFrom(call.counter.usage())
                yield response
                await turn.share()

    def _apply(
        self, steps: list[Step | RequestError], answers: dict[int, Answer]
    ) -> list[pb.GenerateResponse]:
        """Feeds the answers, and closes and removes those that finish."""
        fed: dict[int, Answer] = {}
        for step in steps:
            if isinstance(step, RequestError):
                raise step
            sequence_id, update, stage_ns = step
            if answer := answers.get(sequence_id):  # unless a stop string has ended it
                fed[sequence_id] = answer
                answer.step(update, stage_ns)
                if answer.finished:
                    del answers[sequence_id]
                    self._relay.close(sequence_id)
        return [response for answer in fed.values() for response in answer.take()]
