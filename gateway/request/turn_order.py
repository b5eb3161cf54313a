"""Fits a conversation to a template that would refuse, drop or move some of its turns.

Agents send several system messages, one in the middle, turns of one role in a row, and
conversations whose start they have cut off.
"""

from dataclasses import dataclass
from itertools import groupby

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from gateway.chat_formats.format import Message, result_in_user_turn


def _renders(template: ChatTemplate, *roles: str, **variables: object) -> bool:
    messages = [{"role": role, "content": f"Turn{n}."} for n, role in enumerate(roles)]
    try:
        text = template.render(messages, variables)
    except Refused:
        return False
    places = [text.find(message["content"]) for message in messages]
    return -1 not in places and places == sorted(places)


def _joined(turns: list[Message]) -> Message:
    if len(turns) == 1:
        return turns[0]
    base = turns[-1] if turns[0]["role"] == "assistant" else turns[0]  # the last has the calls
    return base | {"content": "\n\n".join(turn["content"] for turn in turns)}


def _is_question(message: Message) -> bool:
    """As Qwen's templates tell it."""
    text = message["content"].strip()
    is_result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
    return message["role"] == "user" and not is_result


@dataclass(frozen=True)
class TurnOrder:
    """What a template renders as it is."""

    system: bool
    several_systems: bool
    later_system: bool
    users_in_a_row: bool
    developer: bool  # as a role of its own, anywhere
    assistants_in_a_row: bool
    assistant_first: bool
    no_user: bool
    result_without_call: bool

    @classmethod
    def of(cls, template: ChatTemplate, tools: list[Message] | None = None) -> "TurnOrder":
        is_odd = not _renders(template, "user")  # then a user's turn would not mend anything
        return cls(
            _renders(template, "system", "user"),
            _renders(template, "system", "system", "user"),
            _renders(template, "system", "user", "assistant", "system", "user"),
            _renders(template, "user", "user"),
            "developer" in template.source
            and _renders(template, "system", "developer", "user", "assistant", "developer", "user"),
            _renders(template, "user", "assistant", "assistant", "user"),
            is_odd or _renders(template, "assistant", "user"),
            is_odd or _renders(template, "system", tools=tools),
            _renders(template, "user", "tool"),
        )

    def fit(self, messages: list[Message]) -> list[Message]:
        """Every text keeps its place, so that a conversation's start stays cached."""
        role, first = next(groupby(messages, lambda message: message["role"]))
        systems = list(first) if role == "system" and self.system else []
        groups = [[each] for each in systems] if self.several_systems else [systems] * bool(systems)
        for message in self._turns(messages[len(systems) :]):
            if groups and self._must_join(groups[-1][-1], message):
                groups[-1].append(message)
            else:
                groups.append([message])
        return [*map(_joined, groups)]

    def _turns(self, messages: list[Message]) -> list[Message]:
        """Those after the first system turns, in roles that the template takes there."""
        turns: list[Message] = []
        for message in messages:
            follows_call = turns and ("tool_calls" in turns[-1] or turns[-1]["role"] == "tool")
            if message["role"] == "system" and not self.later_system:
                message = message | {"role": "user"}
            elif not (follows_call or self.result_without_call):
                message = result_in_user_turn(message)
            turns.append(message)
        lacks_user = not (self.no_user or any(map(_is_question, turns)))
        starts_wrong = turns and turns[0]["role"] == "assistant" and not self.assistant_first
        return [{"role": "user", "content": ""}, *turns] if lacks_user or starts_wrong else turns

    def _must_join(self, last: Message, message: Message) -> bool:
        if message["role"] == "user":
            return last["role"] in ("user", "tool") and not self.users_in_a_row
        in_a_row = message["role"] == last["role"] == "assistant" and "tool_calls" not in last
        return in_a_row and not self.assistants_in_a_row
