"""Writes an answer's tool calls into its responses, piece by piece."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from draftmesh.v1.gateway_pb2 import GenerateResponse, ToolCall
from gateway.chat_formats.cursor import Malformed

Schema = dict[str, Any]
NAME = re.compile(r"[\w.:-]*")  # of a tool


class Calls:
    """The arguments of a call get their closing brace from `finish`, and only there, so those of
    an unfinished call are never valid JSON."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self.out = GenerateResponse()
        self.begun = self.finished = 0
        self.is_open = False
        self._tools = tools

    def begin(self, name: object) -> Schema:
        """Returns the schema of the tool's arguments."""
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed
        id_, offset = f"call_{secrets.token_hex(12)}", len(self.out.text)
        self.out.tool_calls.add(index=self.begun, id=id_, name=name, text_offset=offset)
        self.begun += 1
        self.is_open = True
        return self._tools[name]

    def put(self, arguments: str) -> None:
        if arguments:
            self._piece().arguments += arguments

    def finish(self) -> None:
        self.put("}")
        self.finished += 1
        self.is_open = False

    def withdraw(self) -> None:
        self._piece().withdrawn = True
        self.is_open = False

    def _piece(self) -> ToolCall:
        if not self.out.tool_calls:
            self.out.tool_calls.add(index=self.begun - 1)
        return self.out.tool_calls[-1]
