"""Measures any server of OpenAI's API."""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from draftmesh.client import Prompt
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.transport.tls import read_authority
from draftmesh.tools.bench.measure import Measurement
from draftmesh.v1.gateway_pb2 import Speculation, Usage

_CONNECT_SECONDS = 30
_OUTPUTS = ("text", "content", "reasoning", "reasoning_content", "tool_calls")


def _complaint(body: str) -> str:
    """The message of an error in OpenAI's form, or else the body's start."""
    try:
        error = json.loads(body)
        error = error.get("error", error)
        return str(error["message"] if isinstance(error, dict) else error)[:500]
    except (ValueError, KeyError, AttributeError):
        return body[:200]


def _usage(reported: dict[str, Any]) -> Usage:
    if reported.get("completion_tokens") is None:
        return Usage()
    usage = Usage(
        prompt_tokens=reported.get("prompt_tokens") or 0,
        completion_tokens=reported["completion_tokens"],
    )
    counts, names = reported.get("speculation"), ("steps", "drafted", "accepted")
    if isinstance(counts, dict) and all(name in counts for name in names):  # a mesh's
        usage.speculation.CopyFrom(Speculation(**{name: counts[name] for name in names}))
    return usage


def open_client(api_key: str | None, ca_certs: str | None) -> httpx2.Client:
    """Uses no proxy and follows no redirects, which would be measured too."""
    trusted = read_authority(ca_certs).decode("ascii", "ignore") if ca_certs else None
    return httpx2.Client(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        verify=ssl.create_default_context(cadata=trusted),
        # Under load, a request may queue for long; but never in this client.
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )


class HttpClient:
    def __init__(self, url: str, api_key: str | None, ca_certs: str | None) -> None:
        self._url = url
        self._client = open_client(api_key, ca_certs)

    def first_model(self) -> str:
        with self._request("/models") as response:
            models = json.loads(response.read())["data"]
            if not models:
                raise DraftmeshError(f"{self._url} lists no model; give --served-model-name")
            return str(models[0]["id"])

    def measure(self, prompt: Prompt, model: str, **sampling: Any) -> Measurement:
        route, key = "/chat/completions", "messages"
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            route, key = "/completions", "prompt"
        body = {name: value for name, value in sampling.items() if value is not None}
        body |= {"model": model, key: prompt, "stream": True}
        body["stream_options"] = {"include_usage": True}
        measurement, finished = Measurement(), False
        with self._request(route, body) as response:
            for event in httpx2.EventSource(response):
                now = time.perf_counter()
                if not (data := event.data.strip()):
                    continue
                if data == "[DONE]":
                    finished = True
                    break
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise DraftmeshError(f"{self._url}{route} broke off: {_complaint(data)}")
                if chunk.get("usage"):
                    measurement.usage = _usage(chunk["usage"])
                for choice in chunk.get("choices") or ():
                    output = choice.get("delta") or choice
                    measurement.text += choice.get("text") or ""
                    measurement.token_ids += choice.get("token_ids") or ()
                    finished |= bool(choice.get("finish_reason"))
                    # A chunk with only the role can come before the prompt has been read.
                    if choice.get("finish_reason") or any(map(output.get, _OUTPUTS)):
                        measurement.first, measurement.last = measurement.first or now, now
        if not measurement.first or not finished:
            problem = (
                "ended its stream before its answer" if measurement.first else "streamed nothing"
            )
            raise DraftmeshError(f"{self._url}{route} {problem}; see the server's log")
        return measurement

    @contextmanager
    def _request(self, route: str, body: object = None) -> Iterator[httpx2.Response]:
        """Also reports what goes wrong in reading the response."""
        url = self._url + route
        try:
            with self._client.stream("POST" if body else "GET", url, json=body) as response:
                if (status := response.status_code) != 200:
                    said = _complaint(next(response.iter_text(65536), "")) or response.reason_phrase
                    hint = "; check --api-key" if status in (401, 403) else ""
                    raise DraftmeshError(f"{url} answered {status}: {said}{hint}")
                yield response
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError):
            raise DraftmeshError(
                f"{url} did not answer as OpenAI's API does; check --base-url"
            ) from None
        except httpx2.HTTPError as error:
            raise DraftmeshError(
                f"the connection to {url} failed ({str(error)[:200]}); is the server running there?"
            ) from None
