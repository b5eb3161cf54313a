from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from pydantic_core import to_json
from starlette.routing import Route

from gateway.errors import NotFound, RequestError, invalid
from gateway.frontends.bodies import Json
from gateway.frontends.exchange import Exchange, Frontend, until
from gateway.frontends.open_responses import requests
from gateway.frontends.open_responses.schema import ResponsesBody
from gateway.frontends.open_responses.store import Stored
from gateway.frontends.open_responses.stores import Action, Stores
from gateway.frontends.open_responses.writer import ResponseWriter
from gateway.generator import Texts
from gateway.responses import Responses
from gateway.routing.peers import Peers
from gateway.telemetry import CHAT, STORE, TOKENIZE

Result = TypeVar("Result")
Named = Mapping[str, Stored] | None  # the stored responses that a request names, once looked up
_FIELDS = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
    "structured_output": "text.format",
}


def _count(stored: Named, texts: Texts, body: ResponsesBody) -> Json:
    tokens = texts[body.model].tokenize(requests.tokenize_request(stored, body))
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


async def _deliver(
    exchange: Exchange, writer: ResponseWriter, background: bool, responses: Responses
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
    def __init__(self, frontend: Frontend, store_bytes: int, peers: Peers) -> None:
        self._uploads = frontend.admission.uploads
        share = store_bytes // frontend.admission.tenants.count
        self._stores = Stores(share, peers)

    async def create(self, exchange: Exchange) -> None:
        store = self._stores.own(exchange.call.tenant)
        async with exchange.receiving():
            jobs, wanted = await self._with_stored(
                exchange,
                lambda named: exchange.prepare(
                    ResponsesBody, partial(requests.generate_request, named)
                ),
            )
        model = exchange.model.name_for(jobs)
        writer = ResponseWriter(wanted, jobs[0].opening.sampling, exchange.model, model)
        async with exchange.answering(jobs, writer) as responses:
            with store.running(writer.id, writer.snapshot, wanted.store) as running:
                work = _deliver(exchange, writer, wanted.background, responses)
                leaving = [] if wanted.background else [exchange.disconnect()]
                try:
                    await until(work, running.cancellation(), *leaving)
                except RequestError as error:
                    writer.fail(error)
                    raise

    async def count_tokens(self, exchange: Exchange) -> None:
        async with exchange.receiving():
            count = await self._with_stored(
                exchange, lambda named: exchange.compute(ResponsesBody, partial(_count, named))
            )
        await exchange.reply([count])

    async def retrieve(self, exchange: Exchange) -> None:
        if exchange.request.query_params.get("stream", "false") != "false":
            raise invalid("stream", "a stream cannot be resumed; ask without it")
        await exchange.reply([(await self._apply("read", exchange)).body])

    async def cancel(self, exchange: Exchange) -> None:
        await exchange.reply([(await self._apply("cancel", exchange)).body])

    async def delete(self, exchange: Exchange) -> None:
        await self._apply("delete", exchange)
        id_ = exchange.request.path_params["id"]
        await exchange.reply([to_json({"id": id_, "object": "response", "deleted": True})])

    async def _apply(self, action: Action, exchange: Exchange) -> Stored:
        id_ = exchange.request.path_params["id"]
        if (stored := await self._stores.apply(exchange.call.tenant, action, id_)) is None:
            raise NotFound("that response is not stored, or no longer", "response_id")
        return stored

    async def _with_stored(
        self, exchange: Exchange, attempt: Callable[[Named], Awaitable[Result]]
    ) -> Result:
        try:
            return await attempt(None)
        except requests.NeedsStored as needs:
            stored = await self._stores.look_up(exchange.call.tenant, needs.ids, needs.previous)
        async with self._uploads.holding(exchange.call.tenant) as charge:
            charge(sum(each.size for each in stored.values()))
            return await attempt(stored)


def make_routes(frontend: Frontend, store_bytes: int, peers: Peers) -> list[Route]:
    routes = _Routes(frontend, store_bytes, peers)
    return [
        frontend.route("POST", "/v1/responses", CHAT, routes.create, _FIELDS),
        frontend.route(
            "POST", "/v1/responses/input_tokens", TOKENIZE, routes.count_tokens, _FIELDS
        ),
        frontend.route("GET", "/v1/responses/{id}", STORE, routes.retrieve),
        frontend.route("DELETE", "/v1/responses/{id}", STORE, routes.delete),
        frontend.route("POST", "/v1/responses/{id}/cancel", STORE, routes.cancel),
    ]
