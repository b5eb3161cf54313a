"""The types of options. msgspec checks a value against its type, and its `Meta` words the error."""

import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta

from draftmesh.runtime.host import MAX_SOCKET_PATH_BYTES


def spelt(metavar: str, expected: str, read: Callable[[str], Any] = str, **limits: Any) -> Meta:
    """How a value is written. `read` turns the text into the value, or raises ValueError."""
    return Meta(title=metavar, description=expected, extra={"read": read}, **limits)


def between(low: int, high: int = 2**31 - 1, auto: bool = False) -> Meta:
    """With `auto`, that word means None."""
    expected = f"{'auto or ' if auto else ''}a whole number from {low} to {high}"
    return spelt(
        "N", expected, lambda text: None if auto and text == "auto" else int(text), ge=low, le=high
    )


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError
    return text.lower() in ("1", "true", "yes", "on")


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError
    json.dumps(value, allow_nan=False)  # Python reads NaN, which is not JSON
    return value


def _quantity(text: str, units: dict[str, int]) -> Decimal:
    match = re.fullmatch(r"\+?(\d+(?:\.\d*)?|\.\d+) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in units or not Decimal(match[1]):
        raise ValueError
    return Decimal(match[1]) * units[match[2]]


def _multiples(text: str) -> dict[str, int]:
    """As in vLLM, a capital letter is binary (4K is 4,096) and a small one decimal."""
    base = 1024 if text.strip()[-1:].isupper() else 1000
    return {letter: base**power for power, letter in enumerate(("", "k", "m", "g", "t"))}


def _token_count(text: str) -> int | None:
    return None if text == "auto" else int(_quantity(text, _multiples(text)))


def byte_size(text: str) -> int:
    units = _multiples(text) | {"b": 1}
    for power, letter in enumerate("kmgt", 1):
        units |= {f"{letter}b": 1000**power, f"{letter}i": 1024**power, f"{letter}ib": 1024**power}
    return int(_quantity(text, units))


def seconds(text: str) -> float:
    units = {"": 1000, "s": 1000, "ms": 1, "m": 60_000}
    return min(1e6, max(0.001, float(_quantity(text, units) / 1000)))


def _path(text: str) -> str:
    """No shell has expanded a path that comes from a file, a variable or a program."""
    path = os.path.expanduser(os.path.expandvars(text) if text.startswith("$") else text)
    if re.match(r"~[^/]*/|\$[\w{(]", path):  # it would become a folder of that name
        raise ValueError
    return path


def with_home(target: str) -> str:
    """Expands ~ in a socket's path."""
    return f"unix:{_path(target[5:])}" if target.startswith("unix:") else target


def address(text: str) -> str:
    text = with_home(text)
    if text.startswith("unix:"):
        valid = 0 < len(os.fsencode(text[5:])) <= MAX_SOCKET_PATH_BYTES
    else:
        match = re.fullmatch(r"(?:dns:(?:///)?)?(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", text, re.A)
        valid = match is not None and int(match[1]) <= 65535
    if not valid:
        raise ValueError
    return text


def api_url(text: str) -> str:
    url = urlsplit(text)
    valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    if not valid or re.search(r"[^!-~]|[?#@]", text):
        raise ValueError
    return text.rstrip("/") + ("" if re.search(r"/v\d", url.path) else "/v1")


_A_PATH = "a path, whose ~USER or $VARIABLE exists"
Count = Annotated[int, between(1)]
Port = Annotated[int, between(0, 65535)]
Threads = Annotated[int, between(1, 1024, auto=True)]
Length = Annotated[
    int, spelt("N", "auto, or 2 tokens or more, such as 4096 or 4K", _token_count, ge=2, lt=2**31)
]
Size = Annotated[int, spelt("SIZE", "a number of bytes, or a size such as 512MiB", byte_size)]
Seconds = Annotated[float, spelt("TIME", "a time such as 50ms or 2s", seconds)]
File = Annotated[str, spelt("FILE", _A_PATH, _path)]
Folder = Annotated[str, spelt("DIR", _A_PATH, _path)]
Model = Annotated[str, spelt("MODEL", "a name or a path", os.path.expanduser)]
ApiUrl = Annotated[str, spelt("URL", "a URL such as http://127.0.0.1:8000", api_url)]
Address = Annotated[
    str,
    spelt("ADDRESS", f"HOST:PORT, or unix:PATH of at most {MAX_SOCKET_PATH_BYTES} bytes", address),
]
Device = Annotated[
    str, spelt("DEVICE", "auto, cpu, cuda or cuda:N", pattern=r"^(auto|cpu|cuda(:[0-9]{1,3})?)\Z")
]
