"""Asks a mesh for each logged answer again, with that answer as the request's prediction.

A prediction changes no token, but the verifier checks a long run of it in each pass.
"""

import json
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import httpx2
import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS
from draftmesh.sampling.noise import choice_seed
from draftmesh.tools.batch.client import reply_to
from draftmesh.tools.verify.answer import Answer
from draftmesh.tools.verify.log import Exchange
from draftmesh.tools.verify.replies import Reply, Usage

# One answer, and a chunk for each token. None of these changes a token.
_REPLAYING = {
    "n": 1,
    "stream": True,
    "stream_options": {"include_usage": True},
    "return_sources": True,
    "return_token_ids": True,
    "draft_tokens": MAX_DRAFT_TOKENS,
}
_INVALID_REQUEST = 400


class Mismatch(Exception):
    """The mesh does not give what the log has."""


class Replayer:
    def __init__(self, client: httpx2.Client, base_url: str, patience: float) -> None:
        self._url, self._reply_to = base_url, partial(reply_to, client, patience=patience)
        with self._reply_to(f"{base_url}/models") as reply:
            try:
                listed = json.loads(reply.read())["data"]
                self._models = [each["id"] for each in listed if each["system_fingerprint"]]
            except (ValueError, LookupError, TypeError):
                raise DraftmeshError(f"{base_url} is no mesh's HTTP API; check --target") from None

    def check(self, exchange: Exchange) -> int:
        """Returns the number of its answers' tokens, or raises Mismatch."""
        answers, count = exchange.answers, exchange.n * len(exchange.bodies)
        if len(answers) != count or sorted(answers) != list(range(count)):
            raise Mismatch(f"the request is for {count} choices, and the log has {sorted(answers)}")
        totals: Counter[str] = Counter()
        for index in range(count):
            try:
                usage = self._replay(exchange, index)
            except Mismatch as mismatch:
                raise Mismatch(f"choice {index}: {mismatch}" if count > 1 else mismatch) from None
            if index % exchange.n:  # a prompt counts once for all its answers
                usage["total_tokens"] -= usage.pop("prompt_tokens")
            totals.update(usage)
        for name, logged in exchange.usage.counts().items():
            if logged != totals[name]:
                raise Mismatch(
                    f"the usage differs: the mesh counts {totals[name]} {name}, "
                    f"and the log has {logged}"
                )
        return totals["completion_tokens"]

    def _replay(self, exchange: Exchange, index: int) -> dict[str, int]:
        """Stops at the first difference. Returns the counts of the answer's usage."""
        logged, seed = exchange.answers[index], _seed(exchange, index)
        # The base model may have another name here. Its fingerprint tells if it is the same.
        is_known = not exchange.model or exchange.model in self._models
        body = exchange.bodies[index // exchange.n] | _REPLAYING
        body |= {"seed": seed, "model": exchange.model if is_known else None}
        body["prediction"] = {"type": "content", "content": logged.prediction()}
        answer, usage = Answer(), Usage()
        with closing(self._stream(exchange.route, body)) as replies:
            for reply in replies:
                if others := exchange.fingerprints - {reply.system_fingerprint}:
                    unknown = "" if is_known else f" (it has no model named {exchange.model!r})"
                    raise Mismatch(
                        f"the fingerprint differs: the mesh has {reply.system_fingerprint}"
                        f"{unknown}, and the log has {min(others)}"
                    )
                usage = reply.usage or usage
                for choice in reply.choices or ():
                    answer.add(choice, reply)
                if answer.has_strayed(logged):
                    break
        if not exchange.streamed:
            answer.drop_withdrawn_calls()
        if difference := answer.difference(logged):
            unseeded = "; the log has no seed, which a sampled answer needs" if seed is None else ""
            raise Mismatch(difference + unseeded)
        return usage.counts()

    def _stream(self, route: str, body: dict[str, Any]) -> Generator[Reply, None, None]:
        url = self._url + route
        with self._reply_to(url, data=json.dumps(body)) as response:
            if response.status_code != 200:
                said = _message(response.read().decode(errors="replace"))
                if response.status_code == _INVALID_REQUEST:
                    raise Mismatch(f"the mesh refuses the request: {said}")
                raise DraftmeshError(f"{url} answered {response.status_code}: {said}")
            for data in _events(response):
                if data == "[DONE]":
                    return
                if (reply := msgspec.convert(json.loads(data), Reply)).error:
                    raise DraftmeshError(f"{url} broke off: {_message(data)}")
                yield reply
        raise DraftmeshError(f"{url} ended its stream before its answer; see the mesh's log")


def _events(response: httpx2.Response) -> Iterator[str]:
    """One with a prompt's logprobs can be large."""
    return (event.data for event in httpx2.EventSource(response, max_event_size=None) if event.data)


def _message(error: str) -> str:
    try:
        return str(json.loads(error)["error"]["message"])
    except (ValueError, LookupError, TypeError):  # a proxy's
        return error[:200]


def _seed(exchange: Exchange, index: int) -> int | None:
    """A prompt's seeds all follow from its first, so that no choice can be picked from many."""
    choice, logged = index % exchange.n, exchange.answers[index].seed
    first = exchange.answers[index - choice].seed if exchange.seed is None else exchange.seed
    seed = logged if first is None else choice_seed(first, choice)
    if logged not in (None, seed):
        raise Mismatch(f"the seed differs: the request gives {seed}, and the log has {logged}")
    return seed
