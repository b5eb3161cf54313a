"""A running request: its answers' responses, in the order that they come."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.v1.gateway_pb2 import GenerateResponse
from draftmesh.v1.verifier_pb2 import Update
from gateway.answer import Answer
from gateway.errors import RequestError, slow_client
from gateway.prompt_scores import PromptScores
from gateway.request.job import Job
from gateway.routing import Relay
from gateway.routing.steps import Step, Steps
from gateway.telemetry import Call

Message = TypeVar("Message")
# A message costs several times what a token does. When tokens come faster than this, all answers
# together, a message carries more of them.
_MESSAGES_PER_SECOND = 1000
_MAX_GAP_SECONDS = 0.1
_TURN_SECONDS = 0.002
_KEEP_ALIVE_SECONDS = 5
_NO_STEP: Step = (0, Update(), {})  # of no sequence: it only ends the wait for one


class _Turn:
    """Has a request with a backlog let the others run now and then."""

    def __init__(self) -> None:
        self._started = time.monotonic()

    async def share(self) -> None:
        if time.monotonic() > self._started + _TURN_SECONDS:
            await asyncio.sleep(0)
            self._started = time.monotonic()


class Responses:
    """Read it once: by iterating over it, or with `stream`."""

    def __init__(self, relay: Relay, jobs: list[Job], call: Call) -> None:
        self.fingerprint = relay.fingerprint(jobs[0].opening.adapter)
        self.scores_prompt = jobs[0].opening.sampling.HasField("prompt_logprobs")
        self.ended = False  # the last response has been taken
        self._relay = relay
        self._jobs = jobs
        self._call = call
        self._steps = Steps()
        self._answers: dict[int, Answer] = {}  # the unfinished ones, by sequence id
        self._keep_alive_due = self._write_due = math.inf

    async def open(self, token_bytes: TokenBytes) -> None:
        """Starts the answers, numbered through."""
        answers, counter, turn = self._answers, self._call.counter, _Turn()
        for job in self._jobs:  # there may be thousands
            if answers:
                await turn.share()
            for sequence_id in self._relay.open(
                job.opening, job.prefix, self._steps, counter.routed, self.fingerprint
            ):
                answers[sequence_id] = Answer(job, len(answers), token_bytes, counter)
            counter.prompt_tokens += len(job.opening.prompt_token_ids)
        counter.answers = len(answers)

    def close(self) -> None:
        for sequence_id in self._answers:
            self._relay.close(sequence_id)

    def fail(self, error: RequestError) -> None:
        """Has the error raised in place of further responses."""
        self._steps.put(error)

    def __aiter__(self) -> AsyncIterator[GenerateResponse]:
        return (response async for response in self._take() if response is not None)

    async def stream(
        self,
        translate: Callable[[GenerateResponse], Sequence[Message]],
        keep_alive: Callable[[], Message] | None,
        write: Callable[[Message], Awaitable[None]],
        client_seconds: float,
        has_long_start: bool,
    ) -> None:
        """Writes an API's messages, with a keep-alive in each silence, whatever its cause.

        With `has_long_start`, an answer's first response is translated off the event loop.
        """
        self._keep_alive_due = time.monotonic() + _KEEP_ALIVE_SECONDS
        watching = asyncio.create_task(self._watch(limit := asyncio.timeout(None)))
        try:
            async with limit:
                async for response in self._take():
                    if response is None:
                        messages: Sequence[Message] = []
                    elif has_long_start and response.HasField("seed"):
                        messages = await asyncio.to_thread(translate, response)
                    else:
                        messages = translate(response)
                    if not messages and keep_alive and time.monotonic() > self._keep_alive_due:
                        messages = [keep_alive()]
                    for message in messages:
                        self._write_due = time.monotonic() + client_seconds
                        await write(message)
                        self._write_due = math.inf
                        self._keep_alive_due = time.monotonic() + _KEEP_ALIVE_SECONDS
        except TimeoutError:
            raise slow_client(client_seconds) from None
        finally:
            watching.cancel()

    async def _watch(self, limit: asyncio.Timeout) -> None:
        """Notices a silence or a stalled write. A timer for each write would slow every token."""
        while (left := self._write_due - time.monotonic()) > 0:
            if time.monotonic() > self._keep_alive_due:
                self._steps.put(_NO_STEP)
            await asyncio.sleep(min(1, left))
        limit.reschedule(0)

    async def _take(self) -> AsyncIterator[GenerateResponse | None]:
        """Gives None when it has woken and there is no response."""
        n, unfinished = self._jobs[0].opening.sampling.n, len(self._answers)
        scores = PromptScores(n) if n > 1 and self.scores_prompt else None
        while self._answers:
            gap = min(_MAX_GAP_SECONDS, self._relay.load / _MESSAGES_PER_SECOND)
            responses = self._apply(await self._steps.take(then_pause=gap))
            self._call.progressed()
            if not responses:
                yield None
            turn = _Turn()
            for response in scores.share(responses) if scores else responses:
                if response.HasField("seed"):
                    response.system_fingerprint = self.fingerprint
                unfinished -= bool(response.finish_reason)
                if not unfinished:
                    self.ended = True
                    response.usage.CopyFrom(self._call.counter.usage())
                yield response
                await turn.share()

    def _apply(self, steps: list[Step | RequestError]) -> list[GenerateResponse]:
        """Feeds the answers, and closes and removes those that finish."""
        fed: dict[int, Answer] = {}
        for step in steps:
            if isinstance(step, RequestError):
                raise step
            sequence_id, update, stage_ns = step
            if answer := self._answers.get(sequence_id):  # unless a stop string has ended it
                fed[sequence_id] = answer
                answer.step(update, stage_ns)
                if answer.finished:
                    del self._answers[sequence_id]
                    self._relay.close(sequence_id)
        return [response for answer in fed.values() for response in answer.take()]
