"""The shapes of request bodies. Their ranges are checked where all frontends meet."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gateway.frontends.bodies import Int32, Json, Many, Shape, ignore, json_text
from gateway.frontends.content import Content, Text
from gateway.frontends.hosted_tools import HostedSearch
from gateway.frontends.openai import tools
from gateway.frontends.openai.tools import Choice, Mode, Name, Tools
from gateway.frontends.options import Label, Options, OutputFormat
from gateway.frontends.template_fields import TemplateFields
from gateway.request.limits import MAX_MESSAGES, MAX_TOOL_CALLS

_MAX_ITEMS = MAX_MESSAGES + MAX_TOOL_CALLS
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_TOOL_LISTS = ("additional_tools", "tool_search_output")
_KNOWN = ("message", "reasoning", "item_reference", *_CALLS, *_OUTPUTS)


class _Item(Shape):
    id: str = ""
    status: str = ""


class Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []
    phase: str = ""


class Reasoning(_Item):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class Call(_Item, tools.Call):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""


class CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""  # none if the client made the output by itself
    name: str = ""
    namespace: str = ""
    output: Content = []


class MoreTools(Shape):
    type: Literal["more_tools"]
    tools: Tools = []


class Report(Shape):
    """Any other item, such as another agent's message or the work of a provider's own tool."""

    type: Literal["report"]
    heading: str
    content: Content = []


class Reference(Shape):
    type: Literal["item_reference"]
    id: Name


Item = Annotated[
    Message | Reasoning | Call | CallOutput | MoreTools | Report | Reference,
    Field(discriminator="type"),
]


def _report(kind: str, item: Json) -> Json:
    if not (content := item.get("content") or item.get("output")):
        ignore(f"input.{kind}")
    about = {"of": "name", "from": "author", "to": "recipient"}
    words = [f"{word} {item[name]}" for word, name in about.items() if item.get(name)]
    return {"type": "report", "heading": " ".join([kind, *words]), "content": content or None}


def _typed_item(item: Any) -> Any:
    """A message and a reference may leave out their type."""
    if isinstance(item, str):
        item = {"role": "user", "content": item}
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind in _TOOL_LISTS:
        return {"type": "more_tools", "tools": item.get("tools")}
    if kind == "message" and item.get("role") == "tool":  # as in chat completions
        call_id = item.get("call_id") or item.get("tool_call_id")
        return {"type": _OUTPUTS[0], "call_id": call_id, "output": item.get("content")}
    return item | {"type": kind} if kind in _KNOWN else _report(str(kind), item)


def _typed_items(value: Any) -> Any:
    items = [value] if isinstance(value, str | dict) else value
    if isinstance(items, list) and len(items) > _MAX_ITEMS:
        raise ValueError(f"must have {_MAX_ITEMS} items at most")
    return [*map(_typed_item, items)] if isinstance(items, list) else items


class TextConfig(Shape):
    format: OutputFormat = OutputFormat.model_construct()


def _as_text(value: Any) -> Any:
    return value if isinstance(value, list | dict) else json_text(value)


class ResponsesBody(Options, TemplateFields, HostedSearch):
    unsupported: ClassVar = Options.unsupported | {"conversation": None}

    input: Annotated[Many[Item], BeforeValidator(_typed_items)] = []
    instructions: Text | None = None
    previous_response_id: Name | None = None
    tools: Tools = []
    tool_choice: Choice = Mode.model_construct()
    parallel_tool_calls: bool | None = None
    text: TextConfig = TextConfig.model_construct()
    include: Many[str] = []
    top_logprobs: Int32 = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    background: bool = False
    metadata: Annotated[
        dict[Label, Annotated[Label, BeforeValidator(_as_text)]], Field(max_length=16)
    ] = {}
    safety_identifier: Label | None = None
    prompt_cache_key: Label | None = None
