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
from gateway.generator import Texts
from gateway.model_table import ServedModel
from gateway.pooled import Pooled
from gateway.request.job import Job
from gateway.telemetry import CHAT, COMPLETION, EMBEDDINGS, RERANK, Call

SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]
_MAX_UNARY_LOGPROBS = 1 << 20


def _generate_request(data: bytes) -> tuple[list[pb.GenerateRequest], str]:
    request = parse(pb.GenerateRequest, data)
    return [request], CHAT if request.messages else COMPLETION


def _embed_request(data: bytes) -> tuple[pb.EmbedRequest, None]:
    return parse(pb.EmbedRequest, data), None


def _embedded(pooled: Pooled) -> pb.EmbedResponse:
    return pb.EmbedResponse(
        embeddings=[pb.Embedding(values=vector.tolist()) for vector in pooled.vectors()],
        usage=pooled.usage,
        system_fingerprint=pooled.fingerprint,
    )


def _rerank_request(data: bytes) -> tuple[pb.RerankRequest, int]:
    request = parse(pb.RerankRequest, data)
    return request, request.top_n


def _reranked(pooled: Pooled, top_n: int) -> pb.RerankResponse:
    return pb.RerankResponse(
        results=[pb.RankedDocument(index=n, relevance_score=s) for n, s in pooled.ranked(top_n)],
        usage=pooled.usage,
        system_fingerprint=pooled.fingerprint,
    )


def _tokenize(texts: Texts, data: bytes) -> pb.TokenizeResponse:
    request = parse(pb.TokenizeRequest, data)
    return pb.TokenizeResponse(token_ids=texts[request.model].tokenize(request))


def _detokenize(texts: Texts, data: bytes) -> pb.DetokenizeResponse:
    request = parse(pb.DetokenizeRequest, data)
    return pb.DetokenizeResponse(text=texts[request.model].detokenize(request.token_ids))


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


def _completed(
    model: ServedModel, job: Job, responses: list[pb.GenerateResponse]
) -> pb.CompleteResponse:
    completed = pb.CompleteResponse(usage=responses[-1].usage)
    responses[-1].ClearField("usage")
    for answer in whole_answers(responses):
        completed.answers.extend(_with_token_texts(model, job, answer))
    return completed


def _with_token_texts(
    model: ServedModel, job: Job, response: pb.GenerateResponse
) -> list[pb.GenerateResponse]:
    if response.logprobs:
        _add_texts(model, response.token_ids, response.logprobs)
    if response.prompt_logprobs:
        _add_texts(model, job.opening.prompt_token_ids[1:], response.prompt_logprobs)
    return [response]


def _add_texts(model: ServedModel, tokens: Iterable[int], entries: Iterable[Logprobs]) -> None:
    text = model.token_bytes.text
    for entry, token in zip(entries, tokens, strict=False):
        entry.token = text(token)
        entry.top_tokens.extend(map(text, entry.top_token_ids))


class Methods:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def Generate(self, context: Any) -> None:
        async with (
            self._prepared(context) as (model, job, call),
            model.answering([job], call) as responses,
        ):
            translate = partial(_with_token_texts, model, job)
            await self._calls.stream(responses, translate, pb.GenerateResponse, context)

    async def Complete(self, context: Any) -> pb.CompleteResponse:
        async with self._prepared(context) as (model, job, call):
            _require_one_message(job.opening)
            async with model.answering([job], call) as responses:
                pieces = [each async for each in responses]
            return await asyncio.to_thread(_completed, model, job, pieces)

    async def Embed(self, context: Any) -> pb.EmbedResponse:
        pooled, _ = await self._calls.pool(EMBEDDINGS, _embed_request, context)
        return await asyncio.to_thread(_embedded, pooled)

    async def Rerank(self, context: Any) -> pb.RerankResponse:
        pooled, top_n = await self._calls.pool(RERANK, _rerank_request, context)
        return await asyncio.to_thread(_reranked, pooled, top_n)

    async def Tokenize(self, context: Any) -> pb.TokenizeResponse:
        return await self._calls.run(_tokenize, context)

    async def Detokenize(self, context: Any) -> pb.DetokenizeResponse:
        return await self._calls.run(_detokenize, context)

    async def GetModelInfo(self, context: Any) -> pb.GetModelInfoResponse:
        request = await self._calls.read_small(pb.GetModelInfoRequest, context)
        return self._calls.generator.model_info(request.model)

    @asynccontextmanager
    async def _prepared(self, context: Any) -> AsyncIterator[tuple[ServedModel, Job, Call]]:
        prepared = self._calls.prepared(_generate_request, context)
        async with prepared as (model, [job], operation, call):
            call.set_operation(operation)
            yield model, job, call
