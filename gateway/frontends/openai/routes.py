"""Chat and text completions, and the routes that describe the model and its tokenizer."""

import time
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.errors import no_verifier
from gateway.frontends.bodies import Json
from gateway.frontends.exchange import Exchange, Frontend, json_response
from gateway.frontends.openai import requests, schema, tokens
from gateway.frontends.openai.responses import ChatWriter, CompletionWriter
from gateway.generator import Texts
from gateway.telemetry import CHAT, COMPLETION, TOKENIZE


def _tokenize(texts: Texts, body: schema.TokenizeBody) -> Json:
    max_model_len = texts.models.max_model_len(body.model)
    ids = texts[body.model].tokenize(requests.tokenize_request(body))
    return {"count": len(ids), "max_model_len": max_model_len, "tokens": ids}


def _detokenize(texts: Texts, body: schema.DetokenizeBody) -> Json:
    return {"prompt": texts[body.model].detokenize(body.tokens)}


class _Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._table = frontend.generator.table
        self._started = int(time.time())

    async def chat(self, exchange: Exchange) -> None:
        async with exchange.receiving():
            jobs, wanted = await exchange.prepare(schema.ChatBody, requests.chat_request)
        await exchange.answer(jobs, ChatWriter(wanted, jobs, exchange.model, exchange.call.id))

    async def complete(self, exchange: Exchange) -> None:
        async with exchange.receiving():
            jobs, wanted = await exchange.prepare(
                schema.CompletionBody, requests.completion_requests
            )
        writer = CompletionWriter(wanted, jobs, exchange.model, exchange.call.id)
        await exchange.answer(jobs, writer)

    async def tokenize(self, exchange: Exchange) -> None:
        await exchange.run(schema.TokenizeBody, _tokenize)

    async def detokenize(self, exchange: Exchange) -> None:
        await exchange.run(schema.DetokenizeBody, _detokenize)

    async def tokenizer_info(self, request: Request) -> Response:
        """What lm-evaluation-harness reads: the special tokens by name, and the template."""
        model = self._table[request.query_params.get("model", "")]
        return json_response(model.vocabulary.named_tokens | {"chat_template": model.chat_template})

    async def version(self, request: Request) -> Response:
        return json_response({"version": version("draftmesh")})

    async def models(self, request: Request) -> Response:
        """Those that have a ready verifier."""
        names = [name for name in self._table.names().names if self._table[name].relay.ready]
        if not names:
            raise no_verifier()
        return json_response({"object": "list", "data": [*map(self._model, names)]})

    async def model(self, request: Request) -> Response:
        return json_response(self._model(request.path_params["name"] or self._table.default.name))

    def _model(self, name: str) -> Json:
        model, adapter = self._table[name], self._table.names().adapter_of(name)
        hello, adapters = model.relay.verifier_hello(), model.relay.adapters()
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftmesh",
            "max_model_len": hello.max_model_len,
            "system_fingerprint": adapters.get(adapter) if adapter else hello.model_fingerprint,
        } | ({"parent": model.name} if adapter else {})


def make_routes(frontend: Frontend) -> list[Route]:
    routes = _Routes(frontend)
    return [
        frontend.route("POST", "/v1/chat/completions", CHAT, routes.chat),
        frontend.route("POST", "/v1/completions", COMPLETION, routes.complete),
        frontend.route(
            "POST", "/inference/v1/generate", COMPLETION, tokens.generate, tokens.FIELDS
        ),
        frontend.route("POST", "/tokenize", TOKENIZE, routes.tokenize),
        frontend.route("POST", "/detokenize", TOKENIZE, routes.detokenize),
        Route("/tokenizer_info", routes.tokenizer_info),
        Route("/version", routes.version),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
    ]
