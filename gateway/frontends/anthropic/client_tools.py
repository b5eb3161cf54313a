"""Anthropic's tools that the client runs. Requests name them, and leave out their schemas."""

import re
from typing import Any

from gateway.frontends.bodies import Json

_VERSIONED = re.compile(r"(bash|text_editor|memory)_(\d{8})")
_LAST_WITH_UNDO, _FIRST_WITH_INSERT_TEXT = "20250124", "20250728"  # of the editor's versions


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _tool(description: str, properties: Json, *required: str) -> Json:
    schema = {"type": "object", "properties": properties, "required": [*required]}
    return {"description": description, "input_schema": schema}


def _file_arguments(commands: list[str], inserted: str) -> Json:
    """`inserted` names the argument with the text to insert."""
    return {
        "command": {
            "type": "string",
            "enum": ["view", "create", "str_replace", "insert", *commands],
        },
        "path": _text("The file's or folder's path."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view: the first and last line, from 1. -1 is the file's end.",
        },
        "file_text": _text("For create: the whole file."),
        "old_str": _text("For str_replace: text that the file has exactly once."),
        "new_str": _text("The text that takes the place of old_str, or is inserted."),
        "insert_line": {"type": "integer", "description": "For insert: the line before, or 0."},
    } | ({} if inserted == "new_str" else {inserted: _text("For insert: the text.")})


def _definition(kind: str, version: str) -> Json:
    if kind == "bash":
        restart = {"type": "boolean", "description": "Start a new shell, and run no command."}
        arguments = {"command": _text("The command to run."), "restart": restart}
        return _tool("Runs a command in a bash shell that keeps its state.", arguments)
    if kind == "memory":
        arguments = _file_arguments(["delete", "rename"], "insert_text")
        arguments |= {name: _text("For rename.") for name in ("old_path", "new_path")}
        about = "Keeps notes between conversations, as files in the folder /memories."
        return _tool(about, arguments, "command")
    arguments = _file_arguments(
        ["undo_edit"] if version <= _LAST_WITH_UNDO else [],
        "insert_text" if version >= _FIRST_WITH_INSERT_TEXT else "new_str",
    )
    return _tool("Views, creates and edits text files.", arguments, "command", "path")


def with_schemas(tools: Any) -> Any:
    """Writes each of these in a request's list of tools as an ordinary tool."""

    def ordinary(tool: Any) -> Any:
        if isinstance(tool, dict) and (match := _VERSIONED.fullmatch(str(tool.get("type")))):
            return tool | _definition(*match.groups()) | {"type": "custom"}
        return tool

    return [*map(ordinary, tools)] if isinstance(tools, list) else tools
