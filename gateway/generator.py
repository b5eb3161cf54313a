"""The one request path, which every frontend translates into. Its methods raise RequestError."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime.limits import OutOfRange, check_token_ids
from draftmesh.v1 import gateway_pb2 as pb
from gateway.answer import Answer
from gateway.chat_formats.markup import MARKERS
from gateway.errors import InvalidRequest, RequestError
from gateway.request.job import Job, Jobs
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from gateway.routing import Relay
from gateway.routing.steps import Step, Steps
from gateway.telemetry import Call
from gateway.text.detokenizer import TokenBytes

Result = TypeVar("Result")
_MAX_ANSWERS = 2048
_MAX_OPEN_BYTES, _MAX_REQUEST_BYTES = 8 << 20, 256 << 20
# A message costs several times what a token does. When tokens come faster than this, all answers
# together, a message carries more of them.
_MESSAGES_PER_SECOND = 1000
_MAX_GAP_SECONDS = 0.1


async def _off_loop(work: Callable[[], Result]) -> Result:
    try:
        return await asyncio.to_thread(work)
    except OutOfRange as error:
        raise InvalidRequest(str(error), error.field) from None


class Generator:
    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        prompts: Prompts,
        rules: SamplingRules,
        relay: Relay,
    ) -> None:
        self.name = name
        self.token_bytes = TokenBytes(vocabulary.tokenizer, MARKERS)
        self._vocabulary = vocabulary
        self._prompts = prompts
        self._jobs = Jobs(vocabulary, prompts, rules)
        self._relay = relay

    def model_info(self) -> pb.GetModelInfoResponse:
        verifier = self._relay.verifier_hello()
        return pb.GetModelInfoResponse(
            name=self.name,
            max_model_len=verifier.max_model_len,
            vocab_size=self._vocabulary.size,
            has_chat_template=self._prompts.has_chat_template,
            fingerprint=verifier.model_fingerprint,
        )

    async def tokenize(self, request: pb.TokenizeRequest) -> list[int]:
        return await _off_loop(lambda: self._prompts.tokenize(request))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        def decode() -> str:
            if len(token_ids) > self._prompts.max_characters:
                raise OutOfRange("token_ids", f"must be {self._prompts.max_characters} at most")
            check_token_ids("token_ids", token_ids, self._vocabulary.size)
            batch = [list(token_ids)]  # unlike decode, the batch call lets go of the GIL
            return str(self._vocabulary.tokenizer.decode_batch(batch, skip_special_tokens=False)[0])

        return await _off_loop(decode)

    async def prepare(self, requests: list[pb.GenerateRequest], call: Call) -> list[Job]:
        """Refuses all that can be refused, and starts nothing."""
        started, max_model_len = time.monotonic_ns(), self._relay.verifier_hello().max_model_len
        if len(requests) > 1 and sum(r.sampling.n or 1 for r in requests) > _MAX_ANSWERS:
            raise InvalidRequest(f"prompts times n must be from 1 to {_MAX_ANSWERS}", "prompt")
        jobs = await _off_loop(lambda: self._prepare(requests, max_model_len))
        for job in jobs:
            job.opening.request_id, job.opening.traceparent = call.id, call.traceparent
        call.tokenized(started)
        return jobs

    @contextmanager
    def answering(
        self, jobs: list[Job], call: Call
    ) -> Iterator[AsyncIterator[pb.GenerateResponse]]:
        """Starts the jobs' answers, numbered through. Leaving the block stops the work."""
        self._relay.require_room(self._relay.load)
        steps, counter = Steps(), call.counter
        answers: dict[int, Answer] = {}  # the unfinished ones, by sequence id
        try:
            for job in jobs:
                for sequence_id in self._relay.open(job.opening, job.prefix, steps, counter.routed):
                    answers[sequence_id] = Answer(job, len(answers), self.token_bytes, counter)
                counter.prompt_tokens += len(job.opening.prompt_token_ids)
            counter.answers = len(answers)
            yield self._responses(steps, answers, call)
        finally:
            for sequence_id in answers:
                self._relay.close(sequence_id)

    def _prepare(self, requests: list[pb.GenerateRequest], max_model_len: int) -> list[Job]:
        jobs, total = [], 0
        for request in requests:
            jobs.append(job := self._jobs.prepare(request, max_model_len))
            total += (size := job.opening.ByteSize()) * job.opening.sampling.n
            if size > _MAX_OPEN_BYTES or total > _MAX_REQUEST_BYTES:
                raise InvalidRequest(
                    f"prompt, schema and other settings may take {_MAX_OPEN_BYTES >> 20} MiB an "
                    f"answer, and {_MAX_REQUEST_BYTES >> 20} MiB for all n; make them smaller"
                )
        return jobs

    async def _responses(
        self, steps: Steps, answers: dict[int, Answer], call: Call
    ) -> AsyncIterator[pb.GenerateResponse]:
        while answers:
            gap = min(_MAX_GAP_SECONDS, self._relay.load / _MESSAGES_PER_SECOND)
            responses = self._apply(await steps.take(then_pause=gap), answers)
            call.progressed()
            if not answers:
                responses[-1].usage.CopyFrom(call.counter.usage())
            for response in responses:
                yield response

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
