from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.errors import ContextLengthExceeded, NotFound, RequestError, fields_named, invalid
from gateway.frontends.exchange import Exchange, Frontend, json_response, until
from gateway.frontends.open_responses import requests
from gateway.frontends.open_responses.schema import ResponsesBody
from gateway.frontends.open_responses.store import Store, Stored
from gateway.frontends.open_responses.writer import ResponseWriter
from gateway.request.job import Job
from gateway.telemetry import CHAT

_MAX_NAMED_BYTES = 32 << 20  # as for a body
_FIELDS = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
    "structured_output": "text.format",
}


def _look_up(store: Store, needs: requests.NeedsStored) -> dict[str, Stored]:
    """Those that are missing are left out, for the preparer to name."""
    found, size = {}, 0
    for id_ in needs.ids:
        if stored := store.get(id_):
            # Of a response whose items are named, the conversation is not needed.
            found[id_] = stored if id_ == needs.previous else Stored(stored.body, b"")
            if (size := size + found[id_].size) > _MAX_NAMED_BYTES:
                limit = f"{_MAX_NAMED_BYTES >> 20} MiB"
                raise ContextLengthExceeded(
                    f"input: the stored responses that it names take over {limit}", "input"
                )
    return found


async def _prepare(exchange: Exchange, store: Store) -> tuple[list[Job], requests.Wanted]:
    try:
        return await exchange.prepare(ResponsesBody, partial(requests.generate_request, None))
    except requests.NeedsStored as needs:
        stored = _look_up(store, needs)
    return await exchange.prepare(ResponsesBody, partial(requests.generate_request, stored))


def _not_found() -> NotFound:
    return NotFound("this gateway has not stored that response, or no longer", "response_id")


def _reply(stored: Stored | None) -> Response:
    if stored is None:
        raise _not_found()
    return Response(stored.body, media_type="application/json")


async def _deliver(
    exchange: Exchange,
    writer: ResponseWriter,
    background: bool,
    responses: AsyncIterator[GenerateResponse],
) -> None:
    """Unstreamed, the writer is fed here too, so that the store sees it on the event loop."""

    def body() -> Iterator[bytes]:
        yield writer.body()

    if writer.streams:
        await exchange.send(writer, responses)
        return
    if background:
        await exchange.reply([writer.body()])
    async for response in responses:
        writer.add(response)
    if not background:
        await exchange.reply(body())


class _Routes:
    def __init__(self, frontend: Frontend, bytes_a_key: int) -> None:
        self._generator = frontend.generator
        self._stores = defaultdict[int, Store](partial(Store, bytes_a_key))

    async def create(self, exchange: Exchange) -> None:
        store = self._stores[exchange.request.state.key]
        async with exchange.receiving():
            with fields_named(_FIELDS):
                jobs, wanted = await _prepare(exchange, store)
        model = self._generator.name_for(jobs)
        writer = ResponseWriter(wanted, jobs[0].opening.sampling, self._generator, model)
        async with self._generator.answering(jobs, exchange.call) as responses:
            with store.running(writer.id, writer.snapshot, wanted.store) as running:
                work = _deliver(exchange, writer, wanted.background, responses)
                leaving = [] if wanted.background else [exchange.disconnect()]
                try:
                    await until(work, running.cancellation(), *leaving)
                except RequestError as error:
                    writer.fail(error)
                    raise

    async def retrieve(self, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise invalid("stream", "a stream cannot be resumed; ask without it")
        return _reply(self._stores[request.state.key].get(request.path_params["id"]))

    async def cancel(self, request: Request) -> Response:
        return _reply(await self._stores[request.state.key].cancel(request.path_params["id"]))

    async def delete(self, request: Request) -> Response:
        if not self._stores[request.state.key].delete(id_ := request.path_params["id"]):
            raise _not_found()
        return json_response({"id": id_, "object": "response", "deleted": True})


def make_routes(frontend: Frontend, bytes_a_key: int) -> list[Route]:
    routes = _Routes(frontend, bytes_a_key)
    return [
        frontend.post("/v1/responses", CHAT, routes.create),
        Route("/v1/responses/{id}", routes.retrieve),
        Route("/v1/responses/{id}", routes.delete, methods=["DELETE"]),
        Route("/v1/responses/{id}/cancel", routes.cancel, methods=["POST"]),
    ]
