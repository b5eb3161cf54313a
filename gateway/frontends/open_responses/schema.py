"""The shapes of request bodies. Their ranges are checked where all frontends meet."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gateway.frontends.bodies import Int32, Json, Many, Shape, only_types
from gateway.frontends.content import Content, Text
from gateway.frontends.options import Options
from gateway.request.limits import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS

_MAX_ITEMS = MAX_MESSAGES + MAX_TOOL_CALLS
Name = Annotated[str, Field(max_length=128)]
Label = Annotated[str, Field(max_length=512)]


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


class Call(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str | Json = ""  # a function's
    input: str = ""  # a custom tool's


class CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content = []


class Reference(Shape):
    type: Literal["item_reference"]
    id: Name


Item = Annotated[Message | Reasoning | Call | CallOutput | Reference, Field(discriminator="type")]


def _typed_items(value: Any) -> Any:
    """A text is a user's message. A message and a reference may leave out their type."""

    def typed(item: Any) -> Any:
        if not isinstance(item, dict) or item.get("type"):
            return item
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}

    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if isinstance(value, list) and len(value) > _MAX_ITEMS:
        raise ValueError(f"must have {_MAX_ITEMS} items at most")
    return [*map(typed, value)] if isinstance(value, list) else value


class Tool(Shape):
    """A custom tool takes one text in place of JSON arguments."""

    type: Literal["function", "custom"] = "function"
    name: Name
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    format: Json = {}  # a custom tool's


class Namespace(Shape):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)]


class NamedTool(Shape):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Annotated[
        Many[NamedTool],
        Field(min_length=1, max_length=MAX_TOOLS),
        only_types("tool_choice", "function", "custom"),
    ]


def _tagged_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class Mode(Shape):
    """A tool_choice that is given as a string."""

    type: Literal["auto", "none", "required"] = "auto"


class Format(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Label = ""
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False  # a schema is always enforced


class TextConfig(Shape):
    format: Format = Format.model_construct()


class ReasoningConfig(Shape):
    effort: str | None = None
    summary: Label | None = None  # the reasoning is given whole


class ResponsesBody(Options):
    unsupported: ClassVar = Options.unsupported | {"conversation": None}

    input: Annotated[Many[Item], BeforeValidator(_typed_items)] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    tools: Annotated[
        Many[Annotated[Tool | Namespace, Field(discriminator="type")]],
        Field(max_length=MAX_TOOLS),
        only_types("tools", "function", "custom", "namespace"),
    ] = []
    tool_choice: Annotated[
        Mode | NamedTool | AllowedTools,
        Field(discriminator="type"),
        BeforeValidator(_tagged_choice),
    ] = Mode.model_construct()
    parallel_tool_calls: bool | None = None
    text: TextConfig = TextConfig.model_construct()
    reasoning: ReasoningConfig = ReasoningConfig.model_construct()
    chat_template_kwargs: Json = {}
    include: Many[str] = []
    top_logprobs: Int32 = 0
    truncation: Literal["auto", "disabled"] = "disabled"  # "auto" allows it, and we never do
    store: bool = True
    background: bool = False
    metadata: Annotated[dict[Label, Label], Field(max_length=16)] = {}
    safety_identifier: Label | None = None
    prompt_cache_key: Label | None = None
