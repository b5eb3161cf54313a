"""A flag is a typed field of a dataclass of options."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from draftmesh.config.values import spelt, switch
from draftmesh.errors import DraftmeshError

REQUIRED: Any = dataclasses.MISSING
Options = TypeVar("Options")


def flag(default: Any, help: str, positional: bool = False, secret: bool = False) -> Any:
    """A tuple makes the flag repeatable, and a bool a switch. A secret is never shown."""
    metadata = {"help": help, "positional": positional}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spelling(kind: Any) -> Any:
    if get_origin(kind) is Annotated:
        return kind.__metadata__[0]
    if get_origin(kind) is Literal:
        return spelt("{" + ",".join(get_args(kind)) + "}", f"one of {', '.join(get_args(kind))}")
    return spelt("", "true or false", switch) if kind is bool else spelt("", "text in UTF-8")


class Flag:
    def __init__(self, field: dataclasses.Field[Any]) -> None:
        self.default: Any = field.default
        self.secret = not field.repr
        self.help, self.positional = field.metadata["help"], field.metadata["positional"]
        self.label = field.name.upper() if self.positional else dashed(field.name)
        self.repeatable = get_origin(field.type) is tuple
        optional = type(None) in get_args(field.type)
        self.type: Any = get_args(field.type)[0] if self.repeatable or optional else field.type
        self.spelling = _spelling(self.type)

    def parse(self, given: Sequence[str | bool], origin: str) -> Any:
        """If the flag is not repeatable, the last value counts."""
        if self.repeatable:
            return tuple(self._value(each, origin) for each in given)
        return self._value(given[-1], origin)

    def _value(self, given: str | bool, origin: str) -> Any:
        text, expected = str(given), self.spelling.description
        try:
            text.encode()  # Python reads bytes that are not UTF-8 as lone surrogates
            if isinstance(given, str) or self.type is bool:
                return msgspec.convert(self.spelling.extra["read"](text), self.type | None)
            expected += ", and not true or false"
        except UnicodeError:
            expected = "text in UTF-8"
        except (ValueError, msgspec.ValidationError):
            pass
        shown = "malformed" if self.secret else repr(text[:200])
        raise DraftmeshError(f"{origin} is {shown}; expected {expected}")


def flags_of(kind: type) -> dict[str, Flag]:
    """A field that was not declared with `flag` is set only by the program."""
    return {field.name: Flag(field) for field in dataclasses.fields(kind) if field.metadata}


def narrow(options: Any, kind: type[Options], **changes: Any) -> Options:
    """Options of another class, with the values of the fields that the two share."""
    names = [name for name in flags_of(kind) if hasattr(options, name)]
    return kind(**{name: getattr(options, name) for name in names} | changes)
