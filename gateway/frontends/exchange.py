"""One request and its reply, for all HTTP APIs: reads the body, has it prepared, and answers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from draftmesh.v1.gateway_pb2 import GenerateRequest, GenerateResponse
from gateway.admission import AdmissionControl
from gateway.errors import ClientGone, Overloaded, RequestError, SlowClient, TooLarge, fields_named
from gateway.frontends.bodies import AnyBody, Json, Parser
from gateway.generator import Generator, Texts
from gateway.model_table import ServedModel
from gateway.request.job import Job
from gateway.request.pooling import PoolingJob, PoolingRequest
from gateway.responses import Responses
from gateway.telemetry import Call
from gateway.uploads import Charge

Native = TypeVar("Native")
Result = TypeVar("Result")
Parse = Callable[[bytes], tuple[AnyBody, list[str]]]
Translate = Callable[[AnyBody], tuple[list[GenerateRequest], Result]]
Handler = Callable[["Exchange"], Awaitable[None]]
IGNORED_FIELDS = "x-draftmesh-ignored-fields"
_MAX_BODY_BYTES = 32 << 20
_PART_BYTES = 1 << 20  # a longer reply is made in parts
_WRITE_BYTES = 64 << 10  # so that little lies in the buffer of a connection that is not read
_JSON_HEADERS = [(b"content-type", b"application/json")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


class Writer(ABC):
    """Translates one request's responses into an API's reply."""

    streams: bool
    head: Json  # the fields that the reply has beside its content
    has_long_start = False  # an answer's first event may hold its whole prompt

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """For a silence, at any point after the first events."""

    @abstractmethod
    def events(self, response: GenerateResponse) -> bytes:
        """The response that has `usage` is the last."""

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes:
        """These end a stream that has started."""

    @abstractmethod
    def whole(self, responses: list[GenerateResponse]) -> Iterable[bytes]:
        """The unstreamed body, in pieces. It is made off the event loop."""


@dataclass(frozen=True)
class Frontend:
    """What the HTTP APIs share."""

    generator: Generator
    admission: AdmissionControl
    strict_fields: bool

    def route(
        self, method: str, path: str, operation: str, handle: Handler, names: Mapping[str, str] = {}
    ) -> Route:
        """`names` gives the API's own name for a native field, for errors."""

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            request, exchange = Request(scope, receive), None
            spanning = self.admission.call(operation, request.headers, request.state.id)
            try:
                with fields_named(names), spanning as call:
                    await handle(exchange := Exchange(self, request, send, call))
            except RequestError as error:
                if not (exchange and exchange.started):
                    raise
                await exchange.end_with(error)

        async def endpoint(request: Request) -> ASGIApp:
            return respond  # to Starlette, a response is any ASGI application

        return Route(path, endpoint, methods=[method])


def _run_parsed(
    parse: Parse[AnyBody], task: Callable[[Texts, AnyBody], object], texts: Texts, data: bytes
) -> tuple[bytes, list[str]]:
    body, ignored = parse(data)
    return to_json(task(texts, body)), ignored


def _translate_parsed(
    parse: Parse[AnyBody], translate: Callable[[AnyBody], tuple[Native, Result]], data: bytes
) -> tuple[Native, tuple[Result, list[str]]]:
    body, ignored = parse(data)
    requests, kept = translate(body)
    return requests, (kept, ignored)


def _next_part(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Joins pieces up to the size of a part, and tells whether more may follow."""
    part, size = [], 0
    for piece in pieces:
        part.append(piece)
        if (size := size + len(piece)) >= _PART_BYTES:
            break
    return b"".join(part), size >= _PART_BYTES


class Exchange:
    model: ServedModel  # that the request names, once it has been prepared

    def __init__(self, frontend: Frontend, request: Request, send: Send, call: Call) -> None:
        self.request = request
        self.call = call
        self.started = False  # the status has been sent, so an error can no longer set it
        self._frontend = frontend
        self._send = send
        self._ignored: list[str] = []
        self._data = b""
        self._unsent = memoryview(b"")
        self._complete = False
        self._streaming: Writer | None = None

    async def run(self, shape: type[AnyBody], task: Callable[[Texts, AnyBody], object]) -> None:
        """Replies with what `compute` gives."""
        async with self.receiving():
            result = await self.compute(shape, task)
        await self.reply([result])

    async def compute(
        self, shape: type[AnyBody], task: Callable[[Texts, AnyBody], object]
    ) -> bytes:
        """Has a preparer parse the body and call `task`, for JSON. Call it within `receiving`."""
        work = partial(_run_parsed, self._parse(shape), task)
        result, self._ignored = await self._frontend.generator.run(work, self._data, self.call)
        return result

    async def prepare(
        self, shape: type[AnyBody], translate: Translate[AnyBody, Result]
    ) -> tuple[list[Job], Result]:
        """Gives the jobs, and what `translate` keeps. Call it within `receiving`."""
        self.model, jobs, (kept, self._ignored) = await self._frontend.generator.prepare(
            partial(_translate_parsed, self._parse(shape), translate), self._data, self.call
        )
        return jobs, kept

    async def prepare_pooling(
        self, shape: type[AnyBody], translate: Callable[[AnyBody], tuple[PoolingRequest, Result]]
    ) -> tuple[PoolingJob, Result]:
        """As `prepare`, for a request to embed or to rerank."""
        self.model, job, (kept, self._ignored) = await self._frontend.generator.prepare_pooling(
            partial(_translate_parsed, self._parse(shape), translate), self._data, self.call
        )
        return job, kept

    @asynccontextmanager
    async def receiving(self) -> AsyncIterator[None]:
        """Reads the body, and holds it while the block runs."""
        async with self._frontend.admission.receiving(self.call, self._read) as self._data:
            try:
                yield
            finally:
                self._data = b""

    async def reply(self, pieces: Iterable[bytes]) -> None:
        """Sends a JSON body."""
        rest, more = iter(pieces), True
        while more:
            part, more = await asyncio.to_thread(_next_part, rest)
            if not self.started:
                length = [] if more else [(b"content-length", b"%d" % len(part))]
                await self._start(_JSON_HEADERS + length)
            await self._write_counted(part, more)

    @asynccontextmanager
    async def answering(self, jobs: list[Job], writer: Writer) -> AsyncIterator[Responses]:
        relay, adapter = self.model.relay, jobs[0].opening.adapter
        if relay.holds_back(adapter):  # or clients that time out and retry would fill the queue
            await until(relay.wait_at_gate(adapter), self.disconnect())
        async with self.model.answering(jobs, self.call) as responses:
            writer.head["system_fingerprint"] = responses.fingerprint
            yield responses

    async def answer(self, jobs: list[Job], writer: Writer) -> None:
        """Generates, and sends the answers. A client that goes away stops the work."""
        async with self.answering(jobs, writer) as responses:
            await until(self.send(writer, responses), self.disconnect())

    async def send(self, writer: Writer, responses: Responses) -> None:
        if writer.streams:
            await self._stream(writer, responses)
        else:
            await self.reply(writer.whole([response async for response in responses]))

    async def disconnect(self) -> None:
        """Raises when the client goes away. Returns when the reply is complete."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if not self._complete:
            raise ClientGone("the client went away")

    async def end_with(self, error: RequestError) -> None:
        """Makes the error a stream's last event. Any other reply that has started is cut off."""
        if self._streaming and not self._complete:
            with suppress(SlowClient, Overloaded):
                await self._write_counted(self._streaming.error_events(error), more=False)

    def _parse(self, shape: type[AnyBody]) -> Parse[AnyBody]:
        parser = Parser(self._frontend.generator.table.names(), self._frontend.strict_fields)
        return partial(parser.parse, shape)

    async def _read(self, charge: Charge) -> bytes:
        too_large = TooLarge(f"the body must be at most {_MAX_BODY_BYTES >> 20} MiB")
        if int(self.request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
            raise too_large
        data, more = bytearray(), True
        while more:
            message = await self.request.receive()
            if message["type"] == "http.disconnect":
                raise ClientGone("the client went away")
            data += message["body"]
            more = message["more_body"]
            if len(data) > _MAX_BODY_BYTES:
                raise too_large
            charge(len(message["body"]))
        return bytes(data)

    async def _stream(self, writer: Writer, responses: Responses) -> None:
        def translate(response: GenerateResponse) -> list[bytes]:
            return [events] if (events := writer.events(response)) else []

        def write(events: bytes) -> Awaitable[None]:
            return self._write(events, more=not responses.ended)

        await self._start(_EVENT_HEADERS)
        self._streaming, admission = writer, self._frontend.admission
        await admission.wait_for_client(write(writer.first_events()))
        await responses.stream(
            translate, writer.keep_alive, write, admission.client_seconds, writer.has_long_start
        )

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if self._ignored:
            names = ", ".join(quote(name, safe="")[:120] for name in self._ignored)
            headers = [*headers, (IGNORED_FIELDS.encode(), names.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.started = True

    async def _write(self, data: bytes, more: bool) -> None:
        """If it is cancelled while it waits for the client, the next write sends what is left."""
        self._unsent, left = memoryview(bytes(self._unsent) + data), True
        while left:
            body, left = bytes(self._unsent[:_WRITE_BYTES]), len(self._unsent) > _WRITE_BYTES
            await self._send(
                {"type": "http.response.body", "body": body, "more_body": more or left}
            )
            self._unsent = self._unsent[_WRITE_BYTES:] if left else memoryview(b"")
        self._complete = not more

    async def _write_counted(self, data: bytes, more: bool) -> None:
        """For bytes that no running request accounts for."""

        async def write(charge: Charge) -> None:
            charge(len(self._unsent) + len(data))
            await self._write(data, more)

        await self._frontend.admission.transfer(self.call.tenant, write)


async def until(work: Coroutine[Any, Any, None], *ends: Coroutine[Any, Any, None]) -> None:
    """Runs all until one of them returns or raises."""
    tasks = [asyncio.create_task(each) for each in (work, *ends)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log that nobody saw it
