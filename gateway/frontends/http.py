"""The HTTP server: uvicorn in the gateway's own event loop, the key, CORS, ids and errors."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftmesh.config.options import GatewayOptions
from draftmesh.runtime import host
from draftmesh.runtime.telemetry.admin import CONTENT_TYPE
from gateway.errors import RequestError, Unauthenticated, no_verifier
from gateway.frontends.anthropic import errors as anthropic_errors
from gateway.frontends.connection import KEEP_ALIVE_SECONDS, Connection
from gateway.frontends.exchange import IGNORED_FIELDS, json_response
from gateway.frontends.openai import errors as openai_errors
from gateway.frontends.sites import Sites
from gateway.routing.load_metrics import load_page
from gateway.telemetry import OUTCOMES, request_id
from gateway.tenants import Tenants

_KEYLESS = ("/health", "/", "/dashboard")  # the page holds no data, and asks for the key itself


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, error = error.status_code, RequestError(error.detail)
        error.http_status = status
    assert isinstance(error, RequestError)
    api = anthropic_errors if request.scope["path"].startswith("/v1/messages") else openai_errors
    response = json_response(api.error_body(error), error.http_status)
    if error.retry_seconds:
        response.headers["retry-after"] = str(error.retry_seconds)
    if error.http_status == Unauthenticated.http_status:
        response.headers["www-authenticate"] = "Bearer"
    return response


def _is_routers_scrape(request: Request) -> bool:
    """It offers no key, and comes neither through a proxy nor from a web page."""
    others = {"authorization", "x-api-key", "forwarded", "x-forwarded-for", "referer"}
    return request.scope["path"] == "/metrics" and others.isdisjoint(request.headers)


def _guarded(app: ASGIApp, tenants: Tenants, sites: Sites, shows_load: bool) -> ASGIApp:
    """Checks a request's key, or without keys its site, and gives it `request.state.id`."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.id = id_ = request_id(request.headers)

        async def send_with_id(message: Message) -> None:
            if "status" in message:  # the second name is Anthropic's
                ids = [(name, id_.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            if scope["path"] not in _KEYLESS:
                tenants.identify(request.headers)
            if scope["path"] != "/health" and not tenants.need_keys:
                sites.check(request.method, request.headers)
        except Unauthenticated as error:
            if shows_load and _is_routers_scrape(request):
                return await Response(load_page(), media_type=CONTENT_TYPE)(scope, receive, send)
            OUTCOMES["unauthenticated"].inc()
            return await (await _on_error(request, error))(scope, receive, send_with_id)
        return await app(scope, receive, send_with_id)

    return guarded


def _with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    exposed = ["x-request-id", "request-id", "retry-after", IGNORED_FIELDS]
    return CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
    )


def _worth_logging(record: logging.LogRecord) -> bool:
    """Not a request that was cut off, nor a warning about a client's HTTP."""
    cut_off = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return record.levelno >= logging.ERROR and not cut_off


class Server(uvicorn.Server):
    def __init__(
        self,
        options: GatewayOptions,
        routes: Sequence[Route],
        tenants: Tenants,
        is_serving: Callable[[], bool],
    ) -> None:
        async def health(request: Request) -> Response:
            if not is_serving():
                raise no_verifier()
            return Response()

        app: ASGIApp = Starlette(
            routes=[*routes, Route("/health", health)],
            exception_handlers=dict.fromkeys((RequestError, HTTPException), _on_error),
        )
        self.listener = host.listen(options.host, options.http_port, "--http-port")
        origins = " ".join(options.allowed_origins).split()
        sites = Sites(origins, options.host, self.listener.getsockname()[0])
        app = _guarded(app, tenants, sites, options.keyless_load_metrics and tenants.need_keys)
        if origins:
            app = _with_cors(app, origins)  # outside the key's check: a preflight has no key
        logging.getLogger("uvicorn.error").addFilter(_worth_logging)
        config = uvicorn.Config(
            app,
            http=cast(Any, partial(Connection, options.client_timeout)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
        )
        super().__init__(config)
        if sys.platform == "linux":  # or what a client never reads would stay buffered for ever
            milliseconds = int(2000 * options.client_timeout)
            self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the gateway's
