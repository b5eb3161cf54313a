"""Sends a batch's requests. Only what the request itself brought about is a result."""

import json
import time

import httpx2

from draftmesh.errors import DraftmeshError
from draftmesh.tools.batch.files import BatchRequest

_NOT_AT_ONCE = ("stream", "stream_options", "background")  # a result is the whole answer
_BUSY = (429, 502, 503, 504)
_NO_ACCESS = (401, 403)
_PAUSE_SECONDS = 1


def send(
    client: httpx2.Client, base_url: str, patience: float, request: BatchRequest
) -> tuple[int, str, object]:
    """Gives the status, the request's id and the body. A busy server gets `patience` seconds."""
    url, deadline = base_url + request.route, None
    fields = {k: v for k, v in request.body.items() if k not in _NOT_AT_ONCE}
    data, headers = json.dumps(fields), {"content-type": "application/json"}
    while True:
        try:
            reply = client.post(url, content=data, headers=headers)
        except httpx2.HTTPError as error:
            raise DraftmeshError(f"the connection to {url} failed ({str(error)[:200]})") from None
        if reply.status_code not in _BUSY:
            break
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() > deadline:
            raise DraftmeshError(f"{url} answered {reply.status_code} for {patience:g} s")
        time.sleep(_PAUSE_SECONDS)
    if reply.status_code in _NO_ACCESS:
        raise DraftmeshError(f"{url} answered {reply.status_code}, so check --api-key")
    try:
        return reply.status_code, reply.headers.get("x-request-id", ""), reply.json()
    except ValueError:
        raise DraftmeshError(f"{url} answered {reply.status_code} with no JSON") from None
