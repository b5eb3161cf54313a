"""The routes that change a running server: vLLM's, and those that prime-rl adds to them."""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from draftmesh.config.compute import ADAPTER_NAME
from gateway.errors import (
    ClientGone,
    Forbidden,
    NotFound,
    TooLarge,
    Unauthenticated,
    UnknownModel,
    invalid,
)
from gateway.frontends.bodies import AnyBody, Body, Parser
from gateway.frontends.exchange import json_response
from gateway.model_table import ModelTable, ServedModel
from gateway.tenants import Tenants

_MAX_BODY_BYTES = 64 << 10
Endpoint = Callable[[Request], Awaitable[Response]]


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must have only printable characters")
    return text


_Text = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
_Path = Annotated[_Text, AfterValidator(os.path.expanduser)]


class _WeightsBody(Body):
    weight_dir: _Path


class _UnloadBody(Body):
    lora_name: _Text


class _LoadBody(_UnloadBody):
    lora_path: _Path
    load_inplace: bool = False


class _Routes:
    """None takes a place in the queue, which is full after a long pause."""

    def __init__(self, table: ModelTable) -> None:
        self._table = table

    async def pause(self, request: Request) -> Response:
        """`keep` waits too: an answer that went on with new weights would mix two sets."""
        relay, mode = self._named(request).relay, request.query_params.get("mode", "wait")
        if mode not in ("wait", "keep", "abort"):
            raise invalid("mode", "must be wait, keep or abort")
        if mode == "abort":
            relay.give_up("the answer was aborted by a pause; try again")
        await relay.gate.pause()
        return json_response({"status": "paused" if relay.gate.paused else "resumed"})

    async def resume(self, request: Request) -> Response:
        self._named(request).relay.gate.resume()
        return json_response({"status": "resumed"})

    async def is_paused(self, request: Request) -> Response:
        return json_response({"is_paused": self._named(request).relay.gate.paused})

    async def update_weights(self, request: Request) -> Response:
        body = await self._body(_WeightsBody, request)
        await self._named(request, body.model).relay.changes.set_weights(body.weight_dir)
        return json_response({"status": "ok"})

    async def load_adapter(self, request: Request) -> Response:
        body = await self._body(_LoadBody, request)
        await self._load(self._named(request, body.model), body)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def replace_adapter(self, request: Request) -> Response:
        """prime-rl loads each step's adapter under one name."""
        body = await self._body(_LoadBody, request)
        body.load_inplace = True
        await self._load(self._named(request, body.model), body)
        return json_response({"status": "ok"})

    async def unload_adapter(self, request: Request) -> Response:
        name = (await self._body(_UnloadBody, request)).lora_name
        if name not in self._table.names().adapters:
            raise UnknownModel(f"lora_name: no adapter {name!r} is loaded", "lora_name")
        await self._table[name].relay.changes.set_adapter(name, "")
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _load(self, model: ServedModel, body: _LoadBody) -> None:
        name, names = body.lora_name, self._table.names()
        if not ADAPTER_NAME.fullmatch(name):
            raise invalid("lora_name", "must have at most 256 characters, and no space or =")
        if name in names.base:
            raise invalid("lora_name", f"{name!r} is a model's name")
        if name in names.adapters and self._table[name] is not model:
            owner = self._table[name].name
            raise invalid("lora_name", f"{name!r} is an adapter of {owner!r}; give that as `model`")
        if name in names.adapters and not body.load_inplace:
            raise invalid(
                "lora_name", f"{name!r} has already been loaded; set load_inplace to replace it"
            )
        await model.relay.changes.set_adapter(name, body.lora_path)

    def _named(self, request: Request, in_body: str = "") -> ServedModel:
        return self._table[in_body or request.query_params.get("model", "")]

    async def _body(self, shape: type[AnyBody], request: Request) -> AnyBody:
        data = b""
        try:
            async for piece in request.stream():
                if len(data := data + piece) > _MAX_BODY_BYTES:
                    raise TooLarge(f"the body must be at most {_MAX_BODY_BYTES >> 10} KiB")
        except ClientDisconnect:
            raise ClientGone("the client went away") from None
        return Parser(self._table.names(), strict=False).parse(shape, data)[0]


async def _guarded(admins: Tenants, endpoint: Endpoint, request: Request) -> Response:
    if not admins.need_keys:
        raise NotFound("this route changes the running server; start that with --admin-key")
    try:
        admins.identify(request.headers)
    except Unauthenticated:
        has_key = "authorization" in request.headers or "x-api-key" in request.headers
        raise (Forbidden if has_key else Unauthenticated)(
            "this route needs the key of --admin-key; send `authorization: Bearer KEY`"
        ) from None
    return await endpoint(request)


def make_routes(table: ModelTable, keys: Sequence[str]) -> list[Route]:
    routes, admins = _Routes(table), Tenants(keys, shared=True)
    endpoints: list[tuple[str, str, Endpoint]] = [
        ("POST", "/pause", routes.pause),
        ("POST", "/resume", routes.resume),
        ("GET", "/is_paused", routes.is_paused),
        ("POST", "/update_weights", routes.update_weights),
        ("POST", "/v1/load_lora_adapter", routes.load_adapter),
        ("POST", "/load_lora_adapter", routes.replace_adapter),
        ("POST", "/v1/unload_lora_adapter", routes.unload_adapter),
    ]
    return [
        Route(path, partial(_guarded, admins, endpoint), methods=[method])
        for method, path, endpoint in endpoints
    ]
