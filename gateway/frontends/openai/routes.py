"""The routes, and how answers go out."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.admission import AdmissionControl
from gateway.errors import ClientGone, RequestError, SlowClient
from gateway.frontends.openai import requests, schema
from gateway.frontends.openai.errors import TooLarge, UnknownModel, error_body, json_response
from gateway.frontends.openai.responses import ChatWriter, CompletionWriter, Writer
from gateway.generator import Generator
from gateway.telemetry import CHAT, COMPLETION, TOKENIZE, Call

_MAX_BODY_BYTES = 32 << 20
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_DONE = b"data: [DONE]\n\n"
Body = TypeVar(
    "Body", schema.ChatBody, schema.CompletionBody, schema.TokenizeBody, schema.DetokenizeBody
)


def _event(content: object) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def _events(writer: Writer, response: GenerateResponse) -> bytes:
    return b"".join(map(_event, writer.chunks(response)))


async def _body(receive: Receive) -> bytes:
    data, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGone("the client went away")
        data += message["body"]
        more = message["more_body"]
        if len(data) > _MAX_BODY_BYTES:
            raise TooLarge(f"the body must be at most {_MAX_BODY_BYTES >> 20} MiB")
    return bytes(data)


async def _unless_gone(work: Coroutine[None, None, None], receive: Receive) -> None:
    async def until_gone() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = tasks = asyncio.create_task(work), asyncio.create_task(until_gone())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientGone("the client went away")
        working.result()
    finally:
        working.cancel()
        watching.cancel()


class _Routes:
    def __init__(self, generator: Generator, admission: AdmissionControl) -> None:
        self._generator = generator
        self._admission = admission
        self._started = int(time.time())

    async def answer(self, operation: str, scope: Scope, receive: Receive, send: Send) -> None:
        request, streaming = Request(scope, receive), False
        try:
            with self._admission.admit(operation, request.headers) as call:
                writer = await self._prepare(operation, request, call)
                headers = [(b"x-request-id", call.id.encode())]
                with self._generator.answering(writer.jobs, call) as responses:
                    if streaming := writer.body.stream:
                        headers += _EVENT_HEADERS
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": headers}
                        )
                        work = self._stream(writer, responses, send)
                    else:
                        work = self._whole(writer, responses, headers, send)
                    await _unless_gone(work, receive)
        except RequestError as error:
            if not streaming:
                raise
            with suppress(SlowClient):
                last = {"type": "http.response.body", "body": _event(error_body(error)) + _DONE}
                async with self._admission.waiting_for_client() as timed:
                    await timed(send(last))

    async def tokenize(self, request: Request) -> Response:
        with self._admission.admit(TOKENIZE, request.headers):
            body = await self._read(request, schema.TokenizeBody)
            native = await asyncio.to_thread(requests.tokenize_request, body)
            tokens = await self._generator.tokenize(native)
            length = self._generator.model_info().max_model_len
            return json_response({"count": len(tokens), "max_model_len": length, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        with self._admission.admit(TOKENIZE, request.headers):
            body = await self._read(request, schema.DetokenizeBody)
            return json_response({"prompt": await self._generator.detokenize(body.tokens)})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model()]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._model())

    async def _prepare(self, operation: str, request: Request, call: Call) -> Writer:
        generator = self._generator
        if operation == CHAT:
            chat = await self._read(request, schema.ChatBody)
            natives = [await asyncio.to_thread(requests.chat_request, chat)]
            jobs = await generator.prepare(natives, call)
            return ChatWriter(chat, jobs, call.id, generator.name, generator.token_bytes)
        body = await self._read(request, schema.CompletionBody)
        natives = await asyncio.to_thread(requests.completion_requests, body)
        jobs = await generator.prepare(natives, call)
        return CompletionWriter(body, jobs, call.id, generator.name, generator.token_bytes)

    async def _stream(
        self, writer: Writer, responses: AsyncIterator[GenerateResponse], send: Send
    ) -> None:
        async with self._admission.waiting_for_client() as timed:
            async for response in responses:
                if response.prompt_logprobs:  # there may be many thousands
                    events = await asyncio.to_thread(_events, writer, response)
                else:
                    events = _events(writer, response)
                more = not response.HasField("usage")
                events += b"" if more else _DONE
                await timed(send({"type": "http.response.body", "body": events, "more_body": more}))

    async def _whole(
        self,
        writer: Writer,
        responses: AsyncIterator[GenerateResponse],
        headers: list[tuple[bytes, bytes]],
        send: Send,
    ) -> None:
        pieces = [response async for response in responses]
        whole = await asyncio.to_thread(lambda: json_response(writer.whole(pieces)))
        headers += whole.raw_headers
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": whole.body})

    def _model(self) -> schema.Json:
        info = self._generator.model_info()
        return {
            "id": info.name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftmesh",
            "max_model_len": info.max_model_len,
        }

    def _check_model(self, name: str) -> None:
        if name and name != self._generator.name:
            raise UnknownModel(f"model: this server has only {self._generator.name!r}", "model")

    async def _read(self, request: Request, shape: type[Body]) -> Body:
        async with self._admission.waiting_for_client() as timed:
            data = await timed(_body(request.receive))
        body = await asyncio.to_thread(schema.parse_body, shape, data)
        self._check_model(body.model)
        return body


def make_routes(generator: Generator, admission: AdmissionControl) -> list[Route]:
    routes = _Routes(generator, admission)

    def answering(path: str, operation: str) -> Route:
        async def endpoint(request: Request) -> partial[Coroutine[None, None, None]]:
            return partial(routes.answer, operation)  # a response is any ASGI application

        return Route(path, endpoint, methods=["POST"])

    return [
        answering("/v1/chat/completions", CHAT),
        answering("/v1/completions", COMPLETION),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/tokenize", routes.tokenize, methods=["POST"]),
        Route("/detokenize", routes.detokenize, methods=["POST"]),
    ]
