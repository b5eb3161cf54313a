"""For the formats whose arguments are not JSON, so that llguidance cannot read their schemas."""

from draftmesh.sampling.grammar import GrammarError
from gateway.chat_formats import schemas
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.format import Message
from gateway.chat_formats.rules import ANY

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern", "format"}
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOURS_AND_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOURS_AND_MINUTES})"
# llguidance knows formats only within JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "uri": r"[a-z][a-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}


def string_terminal(schema: Schema, strict: bool) -> str:
    parts = [ANY]
    if "minLength" in schema or "maxLength" in schema:
        parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        parts.append(schemas.pattern_terminal(pattern))
    if (name := schema.get("format")) in _FORMATS:
        parts.append(schemas.pattern_terminal(f"^{_FORMATS[name]}$"))
    elif name and strict:
        raise GrammarError(f"the call format of this model cannot express the format {name}")
    return " & ".join(parts)


def require_only(keywords: set[str], schema: Schema) -> None:
    if others := sorted(schema.keys() & schemas.CONSTRAINTS - keywords):
        raise GrammarError(f"the call format of this model cannot express {others[0]} there")


def with_object_arguments(message: Message) -> Message:
    """Their templates iterate over a call's arguments, so those that are no object get a key."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [*map(_with_object, message["tool_calls"])]}


def _with_object(call: Message) -> Message:
    function = call["function"]
    if isinstance(function["arguments"], dict):
        return call
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}
