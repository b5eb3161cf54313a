"""Sends a batch's requests. Only what the request itself brought about is a result."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx2

from draftmesh.errors import DraftmeshError
from draftmesh.tools.batch.files import BatchRequest

_NOT_AT_ONCE = ("stream", "stream_options", "background")  # a result is the whole answer
_BUSY = (429, 502, 503, 504)
_NO_ACCESS = (401, 403)
_PAUSE_SECONDS = 1


class Server:
    def __init__(self, client: httpx2.Client, base_url: str, patience: float) -> None:
        self._send = partial(send, client, base_url, patience)
        self._models: dict[str, dict[str, Any]] = {}  # the default one is also under ""
        self.error: DraftmeshError | None = None  # why its models are not known
        try:
            match _call(client, f"{base_url}/models", patience)[2]:
                case {"data": [{"id": _} as first, *others]}:
                    self._models = {"": first} | {each["id"]: each for each in (first, *others)}
        except DraftmeshError as error:
            self.error = error

    def origin(self, request: BatchRequest) -> dict[str, str]:
        """What decides the answer. vLLM has no fingerprint, and names its weights as `root`."""
        model = self._model(request)
        weights = model.get("system_fingerprint") or model.get("root") or model.get("id", "")
        return {"request": request.digest()} | ({} if self.error else {"model": weights})

    def answer(self, request: BatchRequest) -> tuple[int, str, object]:
        reply, listed = self._send(request), self._model(request).get("system_fingerprint")
        match reply[2]:
            case {"system_fingerprint": used} if listed and used != listed:
                raise DraftmeshError("the server changed its model during the run")
        return reply

    def _model(self, request: BatchRequest) -> dict[str, Any]:
        return self._models.get(str(request.body.get("model") or ""), {})


def send(
    client: httpx2.Client, base_url: str, patience: float, request: BatchRequest
) -> tuple[int, str, object]:
    """Gives the status, the request's id and the body. A busy server gets `patience` seconds."""
    fields = {k: v for k, v in request.body.items() if k not in _NOT_AT_ONCE}
    return _call(client, base_url + request.route, patience, json.dumps(fields))


def _call(
    client: httpx2.Client, url: str, patience: float, data: str | None = None
) -> tuple[int, str, object]:
    with reply_to(client, url, patience, data) as reply:
        try:
            body = json.loads(reply.read())
        except ValueError:
            raise DraftmeshError(f"{url} answered {reply.status_code} with no JSON") from None
        return reply.status_code, reply.headers.get("x-request-id", ""), body


@contextmanager
def reply_to(
    client: httpx2.Client, url: str, patience: float, data: str | None = None
) -> Iterator[httpx2.Response]:
    """Gives it unread, and also reports a connection that fails while it is read."""
    method, headers = "POST" if data else "GET", {"content-type": "application/json"}
    deadline = None
    try:
        while True:
            with client.stream(method, url, content=data, headers=headers) as reply:
                if (status := reply.status_code) in _NO_ACCESS:
                    raise DraftmeshError(f"{url} answered {status}, so check --api-key")
                if status not in _BUSY:
                    yield reply
                    return
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() > deadline:
                raise DraftmeshError(f"{url} answered {status} for {patience:g} s")
            time.sleep(_PAUSE_SECONDS)
    except httpx2.HTTPError as error:
        raise DraftmeshError(f"the connection to {url} failed ({str(error)[:200]})") from None
