"""Gathers a conversation that comes as a row of blocks into the turns that templates expect."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from draftmesh.v1.gateway_pb2 import ChatMessage, Image, ToolCall
from gateway.errors import InvalidRequest, invalid
from gateway.frontends.content import Part, Unreadable, text_of

_INSTRUCTIONS = ("system", "developer")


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
        self._refusal: InvalidRequest | None = None
        self._tool_names = {c.id: c.name for each in self._messages for c in each.tool_calls}

    def add(self, message: ChatMessage, content: list[Part], where: str = "messages") -> None:
        """Adds a whole turn. A note takes the place of each part that the model cannot read.

        `where` is the content's place in the request, for an error.
        """
        self._end_assistant_turn()
        unreadable = [part for part in content if isinstance(part, Unreadable)]
        self._refusal = None
        if unreadable and all(each.role in _INSTRUCTIONS for each in reversed(self._messages)):
            problem = f"this model can read text, but not {unreadable[0].kind}; leave the part out"
            self._refusal = invalid(where, problem)
        texts, length, after_text = [], 0, False
        for part in content:
            if isinstance(part, Image):
                message.images.add(url=part.url, text_offset=length)
            else:
                texts.append("\n" * after_text + (part if isinstance(part, str) else part.note))
                length += len(texts[-1])
            after_text = not isinstance(part, Image)
        message.content = "".join(texts)
        self._messages.append(message)

    def content(self, role: str, content: list[Part], where: str = "messages") -> None:
        if role != "assistant":
            self.add(ChatMessage(role=role), content, where)
        elif text := text_of(content):
            self._assistant.texts.append(text)

    def reasoning(self, text: str) -> None:
        if text:
            self._assistant.thoughts.append(text)

    def call(self, id_: str, name: str, arguments: str) -> None:
        self._assistant.calls.append(ToolCall(id=id_, name=name, arguments=arguments))
        self._tool_names[id_] = name

    def result(self, call_id: str, content: list[Part]) -> None:
        name = self._tool_names.pop(call_id, "")
        self.add(ChatMessage(role="tool", tool_call_id=call_id, name=name), content)

    def messages(self) -> list[ChatMessage]:
        """Refuses only a first question that the model cannot read: no conversation is lost."""
        self._end_assistant_turn()
        if self._refusal and self._messages[-1].role == "user":
            raise self._refusal
        return self._messages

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
