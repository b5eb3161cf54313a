"""Fits a conversation to a template that would refuse, drop or move some of its turns.

Agents send several system messages, one in the middle, and user turns in a row.
"""

from dataclasses import dataclass
from itertools import groupby

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from gateway.chat_formats.format import Message


def _renders(template: ChatTemplate, *roles: str) -> bool:
    messages = [{"role": role, "content": f"Turn{n}."} for n, role in enumerate(roles)]
    try:
        text = template.render(messages, {})
    except Refused:
        return False
    places = [text.find(message["content"]) for message in messages]
    return -1 not in places and places == sorted(places)


def _joined(turns: list[Message]) -> Message:
    if len(turns) == 1:
        return turns[0]
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)}


@dataclass(frozen=True)
class TurnOrder:
    """What a template renders as it is."""

    system: bool
    several_systems: bool
    later_system: bool
    users_in_a_row: bool
    developer: bool  # as a role of its own, anywhere

    @classmethod
    def of(cls, template: ChatTemplate) -> "TurnOrder":
        return cls(
            _renders(template, "system", "user"),
            _renders(template, "system", "system", "user"),
            _renders(template, "system", "user", "assistant", "system", "user"),
            _renders(template, "user", "user"),
            "developer" in template.source
            and _renders(template, "system", "developer", "user", "assistant", "developer", "user"),
        )

    def fit(self, messages: list[Message]) -> list[Message]:
        """Every text keeps its place, so that a conversation's start stays cached."""
        role, first = next(groupby(messages, lambda message: message["role"]))
        systems = list(first) if role == "system" and self.system else []
        groups = [[each] for each in systems] if self.several_systems else [systems] * bool(systems)
        for message in messages[len(systems) :]:
            if message["role"] == "system" and not self.later_system:
                message = message | {"role": "user"}
            follows_input = groups and groups[-1][0]["role"] in ("user", "tool")
            if message["role"] == "user" and follows_input and not self.users_in_a_row:
                groups[-1].append(message)
            else:
                groups.append([message])
        return [*map(_joined, groups)]
