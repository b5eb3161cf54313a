"""The shapes of request bodies. Their ranges are checked where all frontends meet."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from gateway.frontends.anthropic import client_tools
from gateway.frontends.bodies import Json, Many, Shape, only_types
from gateway.frontends.content import Content
from gateway.frontends.hosted_tools import HostedSearch
from gateway.frontends.options import Function, Options
from gateway.frontends.template_fields import TemplateFields
from gateway.request.limits import MAX_MESSAGES, MAX_TOOLS

_STRUCTURE = ("thinking", "redacted_thinking", "tool_use", "tool_result")


def _blocks(content: Any) -> Any:
    """Each block that is not reasoning, a call or a result is content."""
    blocks = [content] if isinstance(content, str) else content
    if not isinstance(blocks, list):
        return content
    return [
        block
        if isinstance(block, dict) and block.get("type") in _STRUCTURE
        else {"type": "content", "content": [block]}
        for block in blocks
    ]


class Parts(Shape):
    type: Literal["content"]
    content: Content = []


class Thinking(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str = ""
    name: str = ""
    input: Any = {}


class ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: Content = []
    is_error: bool = False


Block = Annotated[Parts | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Shape):
    role: Literal["user", "assistant", "system", "developer"]
    content: Annotated[Many[Block], BeforeValidator(_blocks)] = []


class Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json = Field({}, alias="input_schema")


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


def _tagged_choice(choice: Any) -> Any:
    """Proxies pass on OpenAI's strings."""
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return choice


class Format(Shape):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Shape):
    effort: str = ""
    format: Format | None = None


class MessagesBody(Options, TemplateFields, HostedSearch):
    unsupported: ClassVar = Options.unsupported | {"thread": None}

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = []
    tools: Annotated[
        Many[Tool],
        Field(max_length=MAX_TOOLS),
        only_types("tools", "custom"),
        BeforeValidator(client_tools.with_schemas),
    ] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tagged_choice)] = (
        ToolChoice.model_construct()
    )
    output_config: OutputConfig = OutputConfig.model_construct()
    output_format: Format | None = None  # the older place of output_config.format
