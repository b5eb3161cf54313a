"""The tools of chat completions and of Responses, each of which takes the other's shapes too.

Models know only plain functions, so namespaces and custom tools are written as such.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from draftmesh.v1 import gateway_pb2 as pb
from gateway.frontends.bodies import Json, Many, Shape, json_text, only_types
from gateway.request.limits import MAX_TOOLS

Name = Annotated[str, Field(max_length=128)]
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def flat(entry: Any) -> Any:
    """Chat completions nest an entry's fields under its type, which by default is function."""
    if not isinstance(entry, dict):
        return entry
    kind = entry.get("type") or "function"
    if not (isinstance(kind, str) and isinstance(inner := entry.get(kind), dict)):
        return entry | {"type": kind}
    return {name: value for name, value in entry.items() if name != kind} | inner | {"type": kind}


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
    tools: Annotated[
        Many[Tool], Field(max_length=MAX_TOOLS), only_types("tools", "function", "custom")
    ]


Tools = Annotated[
    Many[Annotated[Tool | Namespace, Field(discriminator="type"), BeforeValidator(flat)]],
    Field(max_length=MAX_TOOLS),
    only_types("tools", "function", "custom", "namespace"),
]


class Mode(Shape):
    type: Literal["auto", "none", "required"] = "auto"


class NamedTool(Shape):
    type: Literal["function", "custom"]
    name: Annotated[Name, Field(min_length=1)]
    namespace: Name | None = None


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Annotated[
        Many[Annotated[NamedTool, BeforeValidator(flat)]],
        Field(min_length=1, max_length=MAX_TOOLS),
        only_types("tool_choice", "function", "custom"),
    ]


def _tagged_choice(choice: Any) -> Any:
    choice = flat({"type": choice or "auto"} if isinstance(choice, str) else choice)
    is_any = isinstance(choice, dict) and choice["type"] == "any"  # Mistral's and Anthropic's word
    return {"type": "required"} if is_any else choice


Choice = Annotated[
    Mode | NamedTool | AllowedTools, Field(discriminator="type"), BeforeValidator(_tagged_choice)
]


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it."""

    name: str
    namespace: str
    is_custom: bool


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Call(Shape):
    """An earlier one."""

    name: str = ""
    namespace: str = ""
    arguments: Any = ""  # a function's
    input: str | None = None  # a custom tool's

    def native(self, id_: str) -> pb.ToolCall:
        is_custom = self.input is not None and not self.arguments
        arguments = {"input": self.input} if is_custom else self.arguments
        name = full_name(self.namespace, self.name)
        return pb.ToolCall(id=id_, name=name, arguments=json_text(arguments))


def custom_input(arguments: str) -> str | None:
    """None if the call is unfinished. One from within reasoning may not fit, and is given as is."""
    with suppress(ValueError):
        text = from_json(arguments).get("input")
        return text if isinstance(text, str) else arguments
    return None


def functions(entries: Iterable[Tool | Namespace]) -> Iterator[tuple[pb.Tool, Offered]]:
    for entry in entries:
        if isinstance(entry, Tool):
            yield _function(entry, "", "")
        else:
            for index, tool in enumerate(entry.tools):  # the model reads the description once
                yield _function(tool, entry.name, "" if index else entry.description)


def _function(tool: Tool, namespace: str, preamble: str) -> tuple[pb.Tool, Offered]:
    is_custom, lines = tool.type == "custom", [preamble, tool.description]
    if grammar := flat(tool.format).get("definition"):
        lines.append(f"The input must follow this grammar:\n{grammar}")
    function = pb.Tool(
        name=full_name(namespace, tool.name),
        description="\n\n".join(filter(None, lines)),
        parameters=json_text(_ONE_TEXT if is_custom else tool.parameters),
        strict=tool.strict or is_custom,
    )
    return function, Offered(tool.name, namespace, is_custom)


def choice(given: Mode | NamedTool | AllowedTools) -> Json:
    """As fields of the native request."""
    if isinstance(given, Mode):
        return {"tool_choice": given.type}
    if isinstance(given, NamedTool):
        return {"tool_choice": "required", "required_tool": full_name(given.namespace, given.name)}
    names = [full_name(tool.namespace, tool.name) for tool in given.tools]
    return {"tool_choice": given.mode, "allowed_tools": names}
