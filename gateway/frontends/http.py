"""The HTTP frontend: uvicorn in the gateway's own event loop, the key, and errors."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from draftmesh.runtime import host
from draftmesh.runtime.options import GatewayOptions
from gateway.admission import AdmissionControl
from gateway.errors import RequestError, Unauthenticated, no_verifier
from gateway.frontends.openai.errors import error_response

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so they close it
_KEYLESS = ("/health", "/dashboard")  # the page holds no data, and asks for the key itself


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, error = error.status_code, RequestError(error.detail)
        error.http_status = status
    assert isinstance(error, RequestError)
    return error_response(error)


def _worth_logging(record: logging.LogRecord) -> bool:
    """Not a request that was cut off, nor a warning about a client's HTTP."""
    cut_off = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return record.levelno >= logging.ERROR and not cut_off


def _impatient(seconds: float) -> type[H11Protocol]:
    class Protocol(H11Protocol):
        """uvicorn would wait for ever for a request's headers."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._check_later(seconds)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _check_later(self, delay: float) -> None:
            cycle, idle = self.cycle, self.cycle is None or self.cycle.response_complete

            def check() -> None:
                if idle and self.cycle is cycle:
                    self.transport.close()
                else:
                    self._check_later(_KEEP_ALIVE_SECONDS)

            self._timer = self.loop.call_later(delay, check)

    return Protocol


class Server(uvicorn.Server):
    def __init__(
        self,
        options: GatewayOptions,
        routes: Sequence[Route],
        admission: AdmissionControl,
        is_serving: Callable[[], bool],
    ) -> None:
        async def health(request: Request) -> Response:
            if not is_serving():
                raise no_verifier()
            return Response()

        app = Starlette(
            routes=[*routes, Route("/health", health)],
            exception_handlers=dict.fromkeys((RequestError, HTTPException), _on_error),
        )

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                if admission.needs_key and scope["path"] not in _KEYLESS:
                    admission.check_key(Headers(scope=scope).get("authorization", ""))
            except Unauthenticated as error:
                return await error_response(error)(scope, receive, send)
            return await app(scope, receive, send)

        logging.getLogger("uvicorn.error").addFilter(_worth_logging)
        config = uvicorn.Config(
            guarded,
            # h11, since httptools drops the body of a request that offers HTTP/2, as Java's do
            http=_impatient(options.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
        )
        super().__init__(config)
        self.listener = host.listen(options.host, options.http_port, "--http-port")
        if sys.platform == "linux":  # or what a client never reads would stay buffered for ever
            milliseconds = int(2000 * options.client_timeout)
            self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the gateway's
