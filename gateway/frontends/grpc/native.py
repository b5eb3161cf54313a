"""draftmesh.v1.GatewayService."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from draftmesh.v1 import gateway_pb2 as pb
from draftmesh.v1.common_pb2 import Logprobs, Open
from gateway.answer import whole_answers
from gateway.errors import invalid
from gateway.frontends.grpc.calls import Calls, parse
from gateway.request.job import Job, Jobs
from gateway.telemetry import CHAT, COMPLETION, Call

SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]
_MAX_UNARY_LOGPROBS = 1 << 20


def _generate_request(data: bytes) -> tuple[list[pb.GenerateRequest], str]:
    request = parse(pb.GenerateRequest, data)
    return [request], CHAT if request.messages else COMPLETION


def _tokenize(jobs: Jobs, data: bytes) -> pb.TokenizeResponse:
    return pb.TokenizeResponse(token_ids=jobs.tokenize(parse(pb.TokenizeRequest, data)))


def _detokenize(jobs: Jobs, data: bytes) -> pb.DetokenizeResponse:
    return pb.DetokenizeResponse(text=jobs.detokenize(parse(pb.DetokenizeRequest, data).token_ids))


def _require_one_message(opening: Open) -> None:
    """Serializing a message holds the event loop."""
    sampling, each = opening.sampling, 0
    if sampling.HasField("logprobs"):
        each += sampling.max_tokens * (1 + sampling.logprobs)
    if sampling.HasField("prompt_logprobs"):
        each += len(opening.prompt_token_ids) * (1 + sampling.prompt_logprobs)
    if sampling.n * each > _MAX_UNARY_LOGPROBS:
        raise invalid(
            "logprobs",
            f"one response may have {_MAX_UNARY_LOGPROBS}; lower max_tokens or n, or use Generate",
        )


class Methods:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._generator = calls.generator

    async def Generate(self, context: Any) -> None:
        async with (
            self._prepared(context) as (job, call),
            self._generator.answering([job], call) as responses,
        ):
            translate = partial(self._with_token_texts, job)
            await self._calls.stream(responses, translate, pb.GenerateResponse, context)

    async def Complete(self, context: Any) -> pb.CompleteResponse:
        async with self._prepared(context) as (job, call):
            _require_one_message(job.opening)
            async with self._generator.answering([job], call) as responses:
                pieces = [each async for each in responses]
            return await asyncio.to_thread(self._completed, job, pieces)

    async def Tokenize(self, context: Any) -> pb.TokenizeResponse:
        return await self._calls.run(_tokenize, context)

    async def Detokenize(self, context: Any) -> pb.DetokenizeResponse:
        return await self._calls.run(_detokenize, context)

    async def GetModelInfo(self, context: Any) -> pb.GetModelInfoResponse:
        return self._generator.model_info()

    @asynccontextmanager
    async def _prepared(self, context: Any) -> AsyncIterator[tuple[Job, Call]]:
        async with self._calls.prepared(_generate_request, context) as ([job], operation, call):
            call.set_operation(operation)
            yield job, call

    def _completed(self, job: Job, responses: list[pb.GenerateResponse]) -> pb.CompleteResponse:
        completed = pb.CompleteResponse(usage=responses[-1].usage)
        responses[-1].ClearField("usage")
        for answer in whole_answers(responses):
            completed.answers.extend(self._with_token_texts(job, answer))
        return completed

    def _with_token_texts(
        self, job: Job, response: pb.GenerateResponse
    ) -> list[pb.GenerateResponse]:
        if response.logprobs:
            self._add_texts(response.token_ids, response.logprobs)
        if response.prompt_logprobs:
            self._add_texts(job.opening.prompt_token_ids[1:], response.prompt_logprobs)
        return [response]

    def _add_texts(self, tokens: Iterable[int], entries: Iterable[Logprobs]) -> None:
        text = self._generator.token_bytes.text
        for entry, token in zip(entries, tokens, strict=False):
            entry.token = text(token)
            entry.top_tokens.extend(map(text, entry.top_token_ids))
