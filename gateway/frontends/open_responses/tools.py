"""Models know only plain functions, so namespaces and custom tools are written as such."""

from collections.abc import Iterator
from dataclasses import dataclass

from draftmesh.v1 import gateway_pb2 as pb
from gateway.frontends.bodies import Json, json_text
from gateway.frontends.open_responses import schema

_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it."""

    name: str
    namespace: str
    is_custom: bool


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def arguments_of(call: schema.Call) -> str:
    return json_text({"input": call.input} if call.type == "custom_tool_call" else call.arguments)


def flattened(body: schema.ResponsesBody) -> Iterator[tuple[pb.Tool, Offered]]:
    for entry in body.tools:
        if isinstance(entry, schema.Tool):
            yield _function(entry, "", "")
        else:
            for index, tool in enumerate(entry.tools):  # the model reads the description once
                yield _function(tool, entry.name, "" if index else entry.description)


def _function(tool: schema.Tool, namespace: str, preamble: str) -> tuple[pb.Tool, Offered]:
    is_custom, lines = tool.type == "custom", [preamble, tool.description]
    if grammar := tool.format.get("definition"):
        lines.append(f"The input must follow this grammar:\n{grammar}")
    function = pb.Tool(
        name=full_name(namespace, tool.name),
        description="\n\n".join(filter(None, lines)),
        parameters=json_text(_ONE_TEXT if is_custom else tool.parameters),
        strict=tool.strict or is_custom,
    )
    return function, Offered(tool.name, namespace, is_custom)


def choice(given: schema.Mode | schema.NamedTool | schema.AllowedTools) -> Json:
    """As fields of the native request."""
    if isinstance(given, schema.Mode):
        return {"tool_choice": given.type}
    if isinstance(given, schema.NamedTool):
        return {"tool_choice": "required", "required_tool": full_name(given.namespace, given.name)}
    names = [full_name(tool.namespace, tool.name) for tool in given.tools]
    return {"tool_choice": given.mode, "allowed_tools": names}
