"""Plain HTTP, for what the official clients would not send or do not show."""

import http.client
import json
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def body(self):
        return json.loads(self.data)

    @property
    def events(self):
        lines = self.data.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def connect(mesh):
    url = urlsplit(mesh.local.url)
    return socket.create_connection((url.hostname, url.port), timeout=60)


def head(path, length, method="POST", headers=()):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def read_reply(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def fetch(mesh, path, body=b"", headers=()):
    """A POST, or with no body a GET."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with connect(mesh) as client:
        client.sendall(head(path, len(data), "POST" if data else "GET", headers) + data)
        return read_reply(client)
