"""What a chat format gives: how its calls are written, parsed, and held to a grammar."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gateway.chat_formats.calls import Calls, Schema
from gateway.chat_formats.cursor import MARKER, Cursor, Reading
from gateway.chat_formats.rules import Rules

Message = dict[str, Any]  # in OpenAI's shape, as chat templates expect it


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def first_tag(opening: str) -> str:
    """The marker, or the start of a tag, with which it starts. Empty if there is none."""
    if marker := MARKER.match(opening):
        return marker[0]
    return opening if opening.startswith("<") else ""


def text_as_reasoning(message: Message) -> Message:
    """For a template that has no place for the text before a call."""
    if not (message["content"] and "tool_calls" in message):
        return message
    thought = "\n\n".join(filter(None, [message.get("reasoning"), message["content"]]))
    return message | {"content": "", "reasoning": thought, "reasoning_content": thought}


def result_in_user_turn(message: Message) -> Message:
    """For a template that has no place for this tool's result."""
    if message["role"] != "tool":
        return message
    lines = ["<tool_response>", message["content"], "</tool_response>"]
    return message | {"role": "user", "content": "\n".join(filter(None, lines))}


def results_after_calls(messages: list[Message]) -> list[Message]:
    """For a template that drops, refuses or misnames a result that does not follow its call."""
    groups: list[list[Message]] = []  # a turn, with the results that answer it
    by_id: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] != "tool":
            groups.append([message])
            by_id |= {call["id"]: groups[-1] for call in message.get("tool_calls", [])}
        elif message.get("tool_call_id") in by_id:
            by_id[message["tool_call_id"]].append(message)
        elif groups and "tool_calls" in groups[-1][0]:
            groups[-1].append(message)
        else:
            groups.append([result_in_user_turn(message)])
    return [message for group in groups for message in group]


@dataclass(frozen=True)
class ReasoningTags:
    begin: str = "<think>"
    end: str = "</think>"
    gap: str = "\n\n"  # what a grammar puts between the end tag and the answer
    # Some models wrap the answer that follows their reasoning.
    answer_begin: str = ""
    answer_end: str = ""
    channels: bool = False  # reasoning, text and calls are messages of their own, as in Harmony
    other_markers: str = ""  # further ones that the parser must see, even with no tools


@dataclass(frozen=True)
class Function:
    """A tool, as a grammar sees it."""

    name: str
    schema: Schema
    strict: bool  # if so, a keyword that cannot be enforced is a GrammarError


class ChatFormat(ABC):
    """A turn's calls are written as

    calls_begin  call_begin CALL call_end  separator  call_begin CALL call_end  ...  calls_end
    """

    calls_begin = call_begin = call_end = separator = calls_end = ""
    # What models also write in place of calls_begin + call_begin.
    other_openings: tuple[str, ...] = ()
    other_markers = ""  # those that the parser reads, but `write_call` does not write
    reasoning = ReasoningTags()
    parallel = True  # whether a turn can have several calls

    @abstractmethod
    def write_call(self, call: Message) -> str:
        """The CALL for one entry of a message's tool_calls."""

    @abstractmethod
    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """Parses one CALL: begins it and puts its arguments, or raises Malformed."""

    @abstractmethod
    def call_grammar(self, rules: Rules, function: Function) -> str:
        """An expression for a CALL of this function."""

    def history(self, messages: list[Message]) -> list[Message]:
        """The conversation, changed where the family's templates would refuse or garble it."""
        return messages

    def variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The same for the template's variables, of which `tools` is one."""
        return variables

    def write_calls(self, calls: Sequence[Message]) -> str:
        each = (self.call_begin + self.write_call(call) + self.call_end for call in calls)
        return self.calls_begin + self.separator.join(each) + self.calls_end

    def example(self) -> str:
        """A call with placeholders, to show a model the format."""
        call = {
            "id": "functions.NAME:0",
            "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}},
        }
        return self.write_calls([call])

    def calls_in_content(self, message: Message) -> Message:
        """The same turn, for a template that does not write its tool_calls."""
        if "tool_calls" not in message:
            return message
        parts = [message["content"], self.write_calls(message["tool_calls"])]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, parts))}

    @property
    def openings(self) -> tuple[str, ...]:
        """One that starts with a tag may follow text. Any other must start the answer."""
        return self.calls_begin + self.call_begin, *self.other_openings

    def openings_after(self, text: str) -> tuple[str, ...]:
        """Those that count as such after the answer's last characters."""
        return self.openings

    @cached_property
    def opening_markers(self) -> list[str]:
        return [tag for opening in self.openings if (tag := first_tag(opening))]

    @cached_property
    def markers(self) -> frozenset[str]:
        """All that calls are written with. The parser must see those that are special tokens."""
        return frozenset(
            MARKER.findall("".join([self.example(), *self.openings, self.other_markers]))
        )
