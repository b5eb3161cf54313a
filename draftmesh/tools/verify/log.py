"""Reads the requests and responses that are to be checked."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import read_text
from draftmesh.sampling.noise import RANDOM_SEED
from draftmesh.tools.batch.files import BatchRequest
from draftmesh.tools.verify.answer import Answer
from draftmesh.tools.verify.replies import Choice, PromptFields, Reply, Seed, Usage

CHAT, COMPLETIONS = "/chat/completions", "/completions"


class _Settings(msgspec.Struct):
    model: str | None = None
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    seed: Seed | None = None


@dataclass
class Exchange:
    """A request, and the answers that it got."""

    line: int
    route: str  # after /v1
    bodies: list[dict[str, Any]]  # the request, for each of its prompts
    model: str | None
    n: int
    seed: int | None
    streamed: bool
    answers: dict[int, Answer]  # by index
    fingerprints: set[str]
    usage: Usage


def read_log(path: Path, batch: dict[str, BatchRequest] | None) -> tuple[list[Exchange], int]:
    """Also counts the responses that are errors. With a `batch`, the file has its results."""
    found = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                found.append(_exchange(number, *_pair(json.loads(line), batch)))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            cause = f"it is not JSON on one line ({error.msg})" if hasattr(error, "msg") else error
            raise DraftmeshError(f"{path}, line {number}, cannot be checked: {cause}") from None
    if not (exchanges := [each for each in found if each]):
        raise DraftmeshError(f"{path} has no answers; give a request and its response on each line")
    return exchanges, len(found) - len(exchanges)


def _pair(record: object, batch: dict[str, BatchRequest] | None) -> tuple[Any, Any]:
    match record:
        case {"request": request, "response": response} if batch is None:
            return json.loads(request) if isinstance(request, str) else request, response
        case {"custom_id": str(custom_id), "response": {"body": response}}:
            if batch is None:
                raise ValueError("it is a batch's result; give the batch's input as --requests")
            if custom_id not in batch:
                raise ValueError("--requests has no line with its custom_id")
            return batch[custom_id].body, response
    raise ValueError(f"it must have a {'request' if batch is None else 'custom_id'} and a response")


def _decoded(response: str) -> Any:
    """A body that was logged as text: server-sent events, or JSON."""
    events = [line[5:].strip() for line in response.split("\n") if line.startswith("data:")]
    return [json.loads(e) for e in events if e != "[DONE]"] if events else json.loads(response)


def _bodies(request: Any) -> tuple[str, list[dict[str, Any]]]:
    match request:
        case {"extra_body": dict(extra), **rest}:  # the arguments of OpenAI's client
            return _bodies(rest | extra)
        case {"messages": [_, *_]}:
            return CHAT, [request]
        case {"prompt": [str() | list(), *_] as prompts}:
            return COMPLETIONS, [request | {"prompt": prompt} for prompt in prompts]
        case {"prompt": str() | list()}:
            return COMPLETIONS, [request]
    raise ValueError("its request must have messages or a prompt")


def _check_places(choice: Choice, route: str, streamed: bool) -> None:
    """Part of an answer could otherwise be hidden where no client looks for it."""
    if route == COMPLETIONS:
        foreign = ["message", "delta"]
    else:
        foreign = ["text", "message" if streamed else "delta", *PromptFields.__struct_fields__]
    for name in foreign:
        if getattr(choice, name):
            raise ValueError(f"a choice has {name!r}, which its kind of response never has")


def _exchange(line: int, request: Any, response: Any) -> Exchange | None:
    response = _decoded(response) if isinstance(response, str) else response
    streamed = isinstance(response, list)
    chunks = response if streamed else [response]
    replies = [msgspec.convert(chunk, Reply, strict=False) for chunk in chunks]
    choices = [(choice, reply) for reply in replies for choice in reply.choices or ()]
    if not choices:
        if any(reply.error for reply in replies):
            return None
        raise ValueError(f"its response has no choices, as /v1{CHAT} and /v1{COMPLETIONS} give")
    route, bodies = _bodies(request)
    answers: dict[int, Answer] = defaultdict(Answer)
    for choice, reply in choices:
        if choice.index in answers and not streamed:
            raise ValueError("two of its choices have the same index")
        _check_places(choice, route, streamed)
        answers[choice.index].add(choice, reply)
    settings = msgspec.convert(bodies[0], _Settings, strict=False)
    # In a stream, the usage beside a choice is only that of its answer so far.
    totals = [reply.usage for reply in replies if not (streamed and reply.choices)]
    return Exchange(
        line=line,
        route=route,
        bodies=bodies,
        model=settings.model,
        n=settings.n or 1,
        seed=None if settings.seed == RANDOM_SEED else settings.seed,
        streamed=streamed,
        answers=dict(answers),
        fingerprints={reply.system_fingerprint for reply in replies if reply.system_fingerprint},
        usage=next(filter(None, reversed(totals)), Usage()),
    )
