"""Gathers a conversation that comes as a row of blocks into the turns that templates expect."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from draftmesh.v1.gateway_pb2 import ChatMessage, ToolCall


@dataclass
class _Assistant:
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class Turns:
    """All that an assistant gives in a row is one turn. If it is empty, there is no turn."""

    def __init__(self, earlier: Iterable[ChatMessage] = ()) -> None:
        self._messages = list(earlier)
        self._assistant = _Assistant()
        self._tool_names = {c.id: c.name for each in self._messages for c in each.tool_calls}

    def text(self, role: str, text: str) -> None:
        if role != "assistant":
            self._add(ChatMessage(role=role, content=text))
        elif text:
            self._assistant.texts.append(text)

    def reasoning(self, text: str) -> None:
        if text:
            self._assistant.thoughts.append(text)

    def call(self, id_: str, name: str, arguments: str) -> None:
        self._assistant.calls.append(ToolCall(id=id_, name=name, arguments=arguments))
        self._tool_names[id_] = name

    def result(self, call_id: str, text: str) -> None:
        name = self._tool_names.pop(call_id, "")
        self._add(ChatMessage(role="tool", tool_call_id=call_id, name=name, content=text))

    def messages(self) -> list[ChatMessage]:
        self._end_assistant_turn()
        return self._messages

    def _add(self, message: ChatMessage) -> None:
        self._end_assistant_turn()
        self._messages.append(message)

    def _end_assistant_turn(self) -> None:
        turn, self._assistant = self._assistant, _Assistant()
        if turn.thoughts or turn.texts or turn.calls:
            self._messages.append(
                ChatMessage(
                    role="assistant",
                    reasoning="\n".join(turn.thoughts),
                    content="\n".join(turn.texts),
                    tool_calls=turn.calls,
                )
            )
