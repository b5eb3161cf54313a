"""`/inference/v1/generate`: vLLM's route that takes and gives token ids, for trainers."""

from typing import Annotated, ClassVar

from pydantic import Field

from draftmesh.v1.gateway_pb2 import GenerateRequest, GenerateResponse
from gateway.frontends.bodies import Body, Int32, Json, Many
from gateway.frontends.exchange import Exchange
from gateway.frontends.openai import logprobs
from gateway.frontends.openai.responses import ChoicesWriter, Wanted
from gateway.frontends.openai.schema import StreamOptions, TokenId
from gateway.frontends.options import Options

FIELDS = {"prompt": "token_ids", "prompt_token_ids": "token_ids"}


class _SamplingParams(Options):
    """These have vLLM's defaults, and not the checkpoint's: a trainer must know what it samples."""

    temperature: float | None = 1
    top_k: Int32 | None = 0
    top_p: float | None = 1
    min_p: float | None = 0
    repetition_penalty: float | None = 1
    n: Int32 | None = None
    logprobs: Int32 | None = None
    prompt_logprobs: Int32 | None = None
    # They change nothing here.
    detokenize: bool = True
    return_token_ids: bool = True


class _Body(Body):
    unsupported: ClassVar = {"content_parts": [], "features": None, "kv_transfer_params": None}

    token_ids: Annotated[Many[TokenId], Field(min_length=1)]
    sampling_params: _SamplingParams
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    cache_salt: str = ""
    priority: Int32 = 0


def _translate(body: _Body) -> tuple[list[GenerateRequest], Wanted]:
    params = body.sampling_params
    request = params.native(
        None,
        {"n": params.n, "logprobs": params.logprobs, "prompt_logprobs": params.prompt_logprobs},
        prompt_token_ids=body.token_ids,
        cache_salt=body.cache_salt or params.cache_salt,
        priority=body.priority or params.priority,
    )
    request.model = body.model
    return [request], Wanted(
        stream=body.stream,
        usage=body.stream and body.stream_options.include_usage,
        token_ids=False,
        sources=False,
        prompt_logprobs=params.prompt_logprobs is not None,
        logprobs=params.logprobs is not None,
        tokens_as_ids=True,
    )


class _Writer(ChoicesWriter):
    def _content(self, response: GenerateResponse, first: bool) -> Json:
        content: Json = {"token_ids": response.token_ids[:], "logprobs": None}
        if self._wanted.logprobs:
            scores = logprobs.for_chat(self._spell, response.token_ids, response.logprobs)
            content["logprobs"] = {"content": scores}
        return content


async def generate(exchange: Exchange) -> None:
    async with exchange.receiving():
        jobs, wanted = await exchange.prepare(_Body, _translate)
    await exchange.answer(
        jobs, _Writer(wanted, jobs, exchange.model, {"request_id": exchange.call.id})
    )
