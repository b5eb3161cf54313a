"""How models mark their reasoning and tool calls."""

import enum
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
MARKERS = (THINK, END_THINK, CALL, END_CALL)


class Thinking(enum.Enum):
    NEVER = enum.auto()
    MAYBE = enum.auto()  # the answer may open with <think>
    BEGUN = enum.auto()  # the prompt has opened it


class CallFormat(enum.Enum):
    HERMES = "hermes"  # <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere
    LLAMA3 = "llama3_json"  # {"name": ..., "parameters": {...}}, as the whole answer

    @property
    def arguments_key(self) -> str:
        return "arguments" if self is CallFormat.HERMES else "parameters"


@dataclass(frozen=True)
class Markup:
    """What one answer can hold besides plain text."""

    thinking: Thinking = Thinking.NEVER
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True
