"""Turns a dataclass of options into flags and environment variables, and back."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

from draftmesh.errors import DraftmeshError

ENV_PREFIX = "DRAFTMESH_"
REQUIRED: Any = dataclasses.MISSING
Options = TypeVar("Options")


@dataclasses.dataclass(frozen=True)
class _Flag:
    help: str
    parse: Callable[[str], Any]
    metavar: str | None
    positional: bool
    secret: bool


def flag(
    default: Any,
    help: str,
    parse: Callable[[str], Any] | None = None,
    metavar: str | None = None,
    positional: bool = False,
    secret: bool = False,
) -> Any:
    """A field of an options class. A tuple makes the flag repeatable, and a bool a switch.

    `parse` raises ValueError with what it expects, and must accept `str()` of its own results.
    A secret is never shown, and reaches a child by its environment, which other users cannot read.
    """
    spec = _Flag(help, parse or unicode, metavar, positional, secret)
    return dataclasses.field(default=default, repr=not secret, metadata={"flag": spec})


def _fields(options: Any) -> list[tuple[dataclasses.Field[Any], _Flag, str]]:
    return [
        (field, field.metadata["flag"], "--" + field.name.replace("_", "-"))
        for field in dataclasses.fields(options)
    ]


def add_flags(parser: argparse.ArgumentParser, kind: type) -> None:
    """Adds flags that collect raw text; `read_options` parses it."""
    for field, spec, name in _fields(kind):
        help = spec.help
        if field.default not in (REQUIRED, None, (), False) and help != argparse.SUPPRESS:
            shown = field.default[0] if isinstance(field.default, tuple) else field.default
            help += f" (default: {shown})"
        if spec.positional:
            parser.add_argument(field.name, nargs="?", metavar=field.name.upper(), help=help)
        elif isinstance(field.default, bool):
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=help)
        else:
            metavar = spec.metavar or getattr(spec.parse, "metavar", None)
            action = "append" if isinstance(field.default, tuple) else "store"
            parser.add_argument(name, action=action, metavar=metavar, help=help)


def spellings(kind: type) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser, kind)
    return [name for action in parser._actions for name in action.option_strings]


def read_options(kind: type[Options], arguments: argparse.Namespace) -> Options:
    """Each option from its flag, else from DRAFTMESH_<FLAG>, else its default."""
    values = {}
    for field, spec, name in _fields(kind):
        origin = field.name.upper() if spec.positional else name
        given = getattr(arguments, field.name)
        variable = ENV_PREFIX + field.name.upper()
        # An empty secret is an error, or a mistake in setting it would let anyone in.
        if given is None and (os.environ.get(variable) or (spec.secret and variable in os.environ)):
            origin, given = variable, os.environ[variable]
            if isinstance(field.default, tuple):
                given = [item.strip() for item in given.split(",")]
        if given is None:
            if field.default is REQUIRED:
                raise DraftmeshError(f"{origin} is required: {spec.help}")
            continue
        parse = switch if isinstance(field.default, bool) else spec.parse
        parsed = []
        for text in given if isinstance(given, list) else [str(given)]:
            try:
                parsed.append(parse(text))
            except ValueError as error:
                shown = "malformed" if spec.secret else repr(text[:200])
                raise DraftmeshError(f"{origin} is {shown}; expected {error}") from None
        values[field.name] = tuple(parsed) if isinstance(given, list) else parsed[0]
    return kind(**values)


def to_arguments(options: Any) -> list[str]:
    """The command line that gives these options, together with `to_environment`."""
    flags, positionals = [], []
    for field, spec, name in _fields(options):
        value = getattr(options, field.name)
        if spec.positional:
            positionals += ["--", value]
        elif value == field.default or spec.secret:
            continue
        elif isinstance(value, bool):
            flags.append(name if value else "--no" + name[1:])
        else:
            flags += [f"{name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return flags + positionals


def to_environment(options: Any) -> dict[str, str]:
    """A child's environment: ours without the flags' variables, plus the options' secrets."""
    others = {name: text for name, text in os.environ.items() if not name.startswith(ENV_PREFIX)}
    return others | {
        ENV_PREFIX + field.name.upper(): ",".join(getattr(options, field.name))
        for field, spec, _ in _fields(options)
        if spec.secret and getattr(options, field.name)
    }


def typed_flags(options: Any) -> list[str]:
    """The options that the command line, and not the environment, moved from their defaults."""
    return [
        field.name
        for field, _, _ in _fields(options)
        if getattr(options, field.name) != field.default
        and not os.environ.get(ENV_PREFIX + field.name.upper())
    ]


def narrow(options: Any, kind: type[Options], **changes: Any) -> Options:
    """Options of another class, with the values of the fields that the two share."""
    names = [field.name for field, _, _ in _fields(kind) if hasattr(options, field.name)]
    return kind(**{name: getattr(options, name) for name in names} | changes)


def unicode(text: str) -> str:
    """Python reads bytes that are not UTF-8 as lone surrogates, which no message can carry."""
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("text in UTF-8") from None
    return text


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("1", "true", "yes", "on")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    parse.metavar = "{" + ",".join(choices) + "}"  # type: ignore[attr-defined]
    return parse


def integer(low: int, high: int = 2**31 - 1, auto: bool = False) -> Callable[[str], int | None]:
    """With `auto`, that word parses to None."""

    def parse(text: str) -> int | None:
        if auto and text == "auto":
            return None
        if not re.fullmatch(r"[+-]?\d{1,20}", text.strip()) or not low <= int(text) <= high:
            raise ValueError(f"{'auto or ' if auto else ''}a whole number from {low} to {high}")
        return int(text)

    parse.metavar = "N"  # type: ignore[attr-defined]
    return parse


def token_count(text: str) -> int | None:
    """As in vLLM, 4k is 4,000 and 4K is 4,096. `auto` parses to None."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", text.strip())
    if match:
        unit = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}[match[2]]
        text = str(int(Decimal(match[1]) * unit))
    try:
        return integer(2, auto=True)(text)
    except ValueError as error:
        raise ValueError(f"{error}, such as 4096 or 4K") from None


token_count.metavar = "N"  # type: ignore[attr-defined]


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number") from None


def _quantity(text: str, units: dict[str, int], example: str) -> Decimal:
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in units or not Decimal(match[1]):
        raise ValueError(example)
    return Decimal(match[1]) * units[match[2]]


def byte_size(text: str) -> int:
    """As in vLLM, a bare capital letter is binary (1G = 1GiB) and a small one decimal."""
    units = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", 1):
        units |= {f"{letter}b": 1000**power, f"{letter}i": 1024**power, f"{letter}ib": 1024**power}
        units[letter] = (1024 if text.strip()[-1:].isupper() else 1000) ** power
    return int(_quantity(text, units, "a number of bytes, or a size such as 512MiB or 2GiB"))


def seconds(text: str) -> float:
    units = {"": 1000, "s": 1000, "ms": 1, "m": 60_000}
    return min(1e6, max(0.001, float(_quantity(text, units, "a time such as 50ms or 2s") / 1000)))


seconds.metavar = "TIME"  # type: ignore[attr-defined]


def seconds_or(*words: str) -> Callable[[str], float | str]:
    def parse(text: str) -> float | str:
        try:
            return text if text in words else seconds(text)
        except ValueError as error:
            raise ValueError(f"{', '.join(words)}, or {error}") from None

    return parse
