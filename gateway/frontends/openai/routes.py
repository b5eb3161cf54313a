"""Chat and text completions, and the routes that describe the model and its tokenizer."""

import time
from functools import partial
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.frontends.bodies import Json
from gateway.frontends.exchange import Exchange, Frontend, json_response
from gateway.frontends.openai import requests, schema
from gateway.frontends.openai.responses import ChatWriter, CompletionWriter
from gateway.request.job import Jobs
from gateway.telemetry import CHAT, COMPLETION, TOKENIZE


def _tokenize(max_model_len: int, jobs: Jobs, body: schema.TokenizeBody) -> Json:
    tokens = jobs.tokenize(requests.tokenize_request(body))
    return {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}


def _detokenize(jobs: Jobs, body: schema.DetokenizeBody) -> Json:
    return {"prompt": jobs.detokenize(body.tokens)}


class _Routes:
    def __init__(self, frontend: Frontend, chat_template: str | None) -> None:
        self._chat_template = chat_template
        self._generator = frontend.generator
        self._started = int(time.time())

    async def chat(self, exchange: Exchange) -> None:
        async with exchange.receiving():
            jobs, wanted = await exchange.prepare(schema.ChatBody, requests.chat_request)
        await exchange.answer(jobs, ChatWriter(wanted, jobs, self._generator, exchange.call.id))

    async def complete(self, exchange: Exchange) -> None:
        async with exchange.receiving():
            jobs, wanted = await exchange.prepare(
                schema.CompletionBody, requests.completion_requests
            )
        writer = CompletionWriter(wanted, jobs, self._generator, exchange.call.id)
        await exchange.answer(jobs, writer)

    async def tokenize(self, exchange: Exchange) -> None:
        task = partial(_tokenize, self._generator.model_info().max_model_len)
        await exchange.run(schema.TokenizeBody, task)

    async def detokenize(self, exchange: Exchange) -> None:
        await exchange.run(schema.DetokenizeBody, _detokenize)

    async def tokenizer_info(self, request: Request) -> Response:
        """What lm-evaluation-harness reads: the special tokens by name, and the template."""
        named = self._generator.vocabulary.named_tokens
        return json_response(named | {"chat_template": self._chat_template})

    async def version(self, request: Request) -> Response:
        return json_response({"version": version("draftmesh")})

    async def models(self, request: Request) -> Response:
        names = self._generator.models().names
        return json_response({"object": "list", "data": [*map(self._model, names)]})

    async def model(self, request: Request) -> Response:
        return json_response(self._model(request.path_params["name"] or self._generator.name))

    def _model(self, name: str) -> Json:
        info, adapter = self._generator.model_info(), self._generator.models().adapter_of(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftmesh",
            "max_model_len": info.max_model_len,
            "system_fingerprint": info.adapters.get(adapter) if adapter else info.fingerprint,
        } | ({"parent": info.name} if adapter else {})


def make_routes(frontend: Frontend, chat_template: str | None) -> list[Route]:
    routes = _Routes(frontend, chat_template)
    return [
        frontend.route("POST", "/v1/chat/completions", CHAT, routes.chat),
        frontend.route("POST", "/v1/completions", COMPLETION, routes.complete),
        frontend.route("POST", "/tokenize", TOKENIZE, routes.tokenize),
        frontend.route("POST", "/detokenize", TOKENIZE, routes.detokenize),
        Route("/tokenizer_info", routes.tokenizer_info),
        Route("/version", routes.version),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
    ]
