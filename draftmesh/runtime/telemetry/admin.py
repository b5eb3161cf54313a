"""A service's metrics and health over plain HTTP, for scrapers and probes that have no key."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Protocol

import prometheus_client as prometheus

from draftmesh.runtime.host import cannot_listen
from draftmesh.runtime.telemetry.metrics import REGISTRY

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SOCKET_SUFFIX = ".http"  # under `serve`, after the service's name


class Health(Protocol):
    def is_well(self, liveness: bool) -> bool: ...


def _bind(address: str) -> socket.socket:
    if address.startswith("unix:"):
        path = Path(address.removeprefix("unix:"))
        if path.is_socket():  # left by a killed process
            path.unlink()
        return socket.create_server(str(path), family=socket.AF_UNIX)
    name, _, port = address.rpartition(":")
    family = socket.AF_INET6 if name.startswith("[") else socket.AF_INET
    return socket.create_server(
        (name.strip("[]"), int(port)), family=family, dualstack_ipv6=name == "[::]"
    )


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    health: Health


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        health, path = self.server.health, self.path.partition("?")[0]
        status, body = 404, b""
        if path == "/metrics":
            status, body = 200, prometheus.generate_latest(REGISTRY)
        elif path in ("/health", "/live"):
            status = 200 if health.is_well(liveness=path == "/live") else 503
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with suppress(OSError):  # the caller gave up
            super().handle()

    def log_message(self, format: str, *arguments: object) -> None:
        pass


@contextmanager
def serving(address: str | None, health: Health) -> Iterator[None]:
    prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
    if address is None:
        yield
        return
    with _Server(("", 0), _Handler, bind_and_activate=False) as server:
        server.socket.close()
        try:
            server.socket, server.health = _bind(address), health
        except OSError:
            raise cannot_listen(address) from None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
