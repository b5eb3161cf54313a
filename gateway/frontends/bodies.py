"""Parses JSON bodies into shapes, in bounded time, and notes the fields that it does not know."""

import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import from_json, to_json

from gateway.errors import InvalidRequest, invalid
from gateway.request.models import Models

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Json = dict[str, Any]
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # a million errors would take seconds to list

_MAX_COMMAS, _MAX_BRACKETS = 1 << 21, 1 << 20
_MAX_PARSED_BRACKETS = 1 << 18  # each becomes a Python object of some 400 bytes
_FIELDS, _NULL = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.Raw(b"null")
_MAX_SHAPES = 1 << 16  # each takes Python code to check
_MAX_PARTS = 1 << 18  # of contents, which take less
_MAX_NAMED, _MAX_NAME_CHARACTERS = 16, 40  # of the ignored fields, so that a header holds them

_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))

# These change no answer, wherever they are.
_HARMLESS = {
    "annotations",
    "cache_control",
    "include_obfuscation",
    "metadata",
    "parsed",
    "parsed_arguments",
    "prompt_cache_key",
    "prompt_cache_retention",
    "provider_specific_fields",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}


@dataclass
class _Parsing:
    strict: bool
    shapes: int = 0
    parts: int = 0
    ignored: dict[str, None] = field(default_factory=dict)  # an ordered set


_parsing: ContextVar[_Parsing] = ContextVar("parsing")


def ignore(name: str) -> None:
    """For a shape's validators: notes a part of the request that is left out, or refuses it."""
    parsing, name = _parsing.get(), name[:_MAX_NAME_CHARACTERS]
    if parsing.strict:
        raise invalid(name, "is not supported")
    if len(parsing.ignored) < _MAX_NAMED:
        parsing.ignored[name] = None


def count_parts(count: int) -> None:
    """For the validator that is about to read this many parts of a content."""
    parsing = _parsing.get()
    parsing.parts += count
    if parsing.parts > _MAX_PARTS:
        raise InvalidRequest(f"the body must have {_MAX_PARTS} content parts at most")


def only_types(name: str, *kinds: str) -> BeforeValidator:
    """For the list `name`: ignores its entries of other types, such as a provider's own tools."""

    def is_kept(entry: Any) -> bool:
        kind = entry.get("type") if isinstance(entry, dict) else None
        if is_other := isinstance(kind, str) and kind not in kinds:
            ignore(f"{name}.{kind}")
        return not is_other

    return BeforeValidator(lambda v: [*filter(is_kept, v)] if isinstance(v, list) else v)


class Shape(BaseModel):
    """A JSON object of a request. null counts as absent."""

    # Other servers' names for our fields.
    renamed: ClassVar[dict[str, str]] = {}
    # Fields that we lack and that would change the answer, each with the value that does not,
    # or a tuple of such values.
    unsupported: ClassVar[dict[str, object]] = {}

    @classmethod
    @cache
    def _names(cls) -> frozenset[str]:
        return frozenset(each.alias or name for name, each in cls.model_fields.items())

    @classmethod
    def reads(cls, name: str) -> bool:
        return name in cls._names() or name in cls.renamed or name in cls.unsupported

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        parsing, names, known = _parsing.get(), cls._names(), Json()
        parsing.shapes += 1
        if parsing.shapes > _MAX_SHAPES:
            raise InvalidRequest(
                f"the body must have {_MAX_SHAPES} objects at most in its messages and tools"
            )
        for given, value in data.items():
            name = cls.renamed.get(given) or given
            if value is None:
                continue
            if name in names:
                if known.setdefault(name, value) is not value and known[name] != value:
                    raise invalid(name, "is given under two names, with different values")
            elif name in cls.unsupported:
                neutral = cls.unsupported[name]
                if value not in ("", [], *(neutral if isinstance(neutral, tuple) else [neutral])):
                    raise invalid(name, "is not supported")
            elif name not in _HARMLESS and len(parsing.ignored) < _MAX_NAMED:
                ignore(name)
        return known


class Body(Shape):
    model: str = ""


AnyBody = TypeVar("AnyBody", bound=Body)


def json_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _well_formed(data: bytes) -> bytes:
    """Replaces each half of a surrogate pair, which JavaScript leaves where it cuts a string."""
    if b"\0" in data:  # which is not JSON
        return data
    # An escaped backslash is hidden meanwhile, since it starts no escape.
    mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", data.replace(b"\\\\", b"\0"))
    return mended.replace(b"\0", b"\\\\") if count else data


def _split(data: bytes) -> dict[str, msgspec.Raw]:
    """The body's fields, each still as its JSON text."""
    # Counting is a thousand times faster than parsing, and bounds its time and memory.
    if data.count(b",") > _MAX_COMMAS:
        raise InvalidRequest(f"the body must have {_MAX_COMMAS} values or commas at most")
    if _brackets(data) > _MAX_BRACKETS:
        raise InvalidRequest(f"the body must have {_MAX_BRACKETS} lists and objects at most")
    try:
        return _FIELDS.decode(_well_formed(data.removeprefix(b"\xef\xbb\xbf")))
    except msgspec.ValidationError:
        raise InvalidRequest("the body must be a JSON object") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON in UTF-8: {error}") from None


def _json_object(shape: type[Shape], data: bytes) -> Json:
    """Parses only the fields that the shape reads. The others keep their names, to be noted."""
    fields, brackets = Json(), 0
    for name, raw in _split(data).items():
        if not shape.reads(name):
            fields[name] = None if raw == _NULL else raw
            continue
        text = bytes(raw)
        if (brackets := brackets + _brackets(text)) > _MAX_PARSED_BRACKETS:
            limit = f"{_MAX_PARSED_BRACKETS} lists and objects at most"
            raise invalid(name, f"must have {limit}, with the fields before it")
        try:
            fields[name] = from_json(text, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise InvalidRequest(f"the body is not JSON in UTF-8: in {name}, {error}") from None
    return fields


def _refusal(error: ValidationError) -> InvalidRequest:
    """Of a union's errors, the deepest is that of the member which the client meant."""
    deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    path = [str(part)[:80] for part in deepest["loc"] if "[" not in str(part)]
    problem = deepest["msg"].removeprefix("Value error, ")[:400]
    return invalid(".".join(path) or "the body", problem)


@dataclass(frozen=True)
class Parser:
    models: Models
    strict: bool  # --strict-fields

    def parse(self, shape: type[AnyBody], data: bytes) -> tuple[AnyBody, list[str]]:
        """Also gives the names of the fields that were ignored."""
        _parsing.set(parsing := _Parsing(self.strict))
        try:
            body = shape.model_validate(_json_object(shape, data))
        except ValidationError as error:
            raise _refusal(error) from None
        self.models.adapter_of(body.model)
        return body, list(parsing.ignored)
