"""What the parser and the grammar must know about one answer."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from gateway.chat_formats.calls import Schema
from gateway.chat_formats.cursor import MARKER
from gateway.chat_formats.format import ChatFormat, ReasoningTags

# Special tokens that are never hidden from an answer's text, since clients parse them too.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Thinking(enum.Enum):
    NEVER = enum.auto()
    MAYBE = enum.auto()  # the answer may open with reasoning
    BEGUN = enum.auto()  # the prompt has opened it


@dataclass(frozen=True)
class Markup:
    """What one answer can hold besides plain text."""

    thinking: Thinking = Thinking.NEVER
    calls: ChatFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # those that may be called, by name
    parallel_calls: bool = True
    tags: ReasoningTags = field(default_factory=ReasoningTags)
    thinking_budget: int | None = None  # in tokens

    @property
    def is_plain(self) -> bool:
        return self.thinking is Thinking.NEVER and self.calls is None

    @property
    def markers(self) -> frozenset[str]:
        """What the parser looks for, and so must see even if it is a special token."""
        tags = self.tags.begin + self.tags.end + self.tags.gap + self.tags.other_markers
        found = () if self.thinking is Thinking.NEVER else MARKER.findall(tags)
        return frozenset(found) | (self.calls.markers if self.calls else frozenset())
