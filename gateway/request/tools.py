"""Checks a request's tools, and tells a chat template that knows nothing of tools about them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from draftmesh.v1.gateway_pb2 import GenerateRequest, Tool
from gateway.chat_formats import schemas
from gateway.chat_formats.format import ChatFormat, Message, to_json
from gateway.errors import invalid

_NAME = re.compile(r"[\w.:-]{1,128}")
MAX_SCHEMA_CHARACTERS, _MAX_DEPTH = 512 << 10, 100


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [
            child for each in level for child in (each.values() if isinstance(each, dict) else each)
        ]
        depth += 1
    return depth


def json_object(field: str, text: str) -> dict[str, Any]:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise invalid(field, f"must have {MAX_SCHEMA_CHARACTERS} characters at most")
    try:
        value = json.loads(text or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no NaN or lone surrogate
    except (ValueError, RecursionError) as error:
        raise invalid(field, f"must be a JSON object ({error})") from None
    if not isinstance(value, dict):
        raise invalid(field, "must be a JSON object")
    if _depth(value) > _MAX_DEPTH:
        raise invalid(field, f"must be nested {_MAX_DEPTH} deep at most")
    return value


def describe(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """In the shape that chat templates expect, which is OpenAI's."""
    described = []
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            raise invalid("tools", "a name must be 1 to 128 letters, digits, or any of _ . : -")
        function: dict[str, Any] = {"name": tool.name, "description": tool.description}
        function["parameters"] = parameters(tool)
        described.append({"type": "function", "function": function})
    if len({tool.name for tool in tools}) < len(tools):
        raise invalid("tools", "two have the same name")
    return described


def parameters(tool: Tool) -> dict[str, Any]:
    schema = json_object(f"tools ({tool.name}'s parameters)", tool.parameters)
    schema = _with_root_resolved(schema)
    return schema or {"type": "object", "properties": {}, "additionalProperties": False}


def _with_root_resolved(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic writes a recursive model as a $ref, in which templates would find no arguments."""
    rest = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
    reference = str(schema.get("$ref"))
    if not reference.startswith("#/") or rest.keys() & schemas.CONSTRAINTS - {"type"}:
        return schema
    target = schemas.target(reference, schema)
    return target | rest if isinstance(target, dict) else schema


def callable_tools(request: GenerateRequest) -> list[Tool]:
    if request.tool_choice not in ("", "auto", "none", "required"):
        raise invalid("tool_choice", "must be auto, none or required")
    if request.tools and not request.messages:
        raise invalid("tools", "they need messages, not a prompt")
    names = set(request.allowed_tools)
    if unknown := names - {tool.name for tool in request.tools}:
        raise invalid("allowed_tools", f"{min(unknown)[:128]!r} is not one of the tools")
    allowed = [tool for tool in request.tools if not names or tool.name in names]
    if request.required_tool:
        named = [tool for tool in allowed if tool.name == request.required_tool]
        if not named or request.tool_choice == "none":
            raise invalid(
                "tool_choice", f"{request.required_tool!r} is not a tool that may be called"
            )
        return named
    if request.tool_choice == "required" and not request.tools:
        raise invalid("tool_choice", "required needs tools")
    return [] if request.tool_choice == "none" else allowed


def in_system_turn(
    messages: list[Message], tools: list[dict[str, Any]], chat_format: ChatFormat
) -> list[Message]:
    """Describes the tools in words, for a template that has no place for them."""
    lines = ["You can call these functions:\n<tools>", *map(to_json, tools), "</tools>"]
    return with_instructions(messages, [*lines, "To call one, write:", chat_format.example()])


def with_instructions(messages: list[Message], lines: list[str]) -> list[Message]:
    """Adds them to the first system turn."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    content = "\n".join([messages[0]["content"], "", *lines]).lstrip()
    return [messages[0] | {"content": content}, *messages[1:]]
