"""gpt-oss's Harmony. An answer is a row of messages, each with a channel and perhaps a recipient.

<|channel|>analysis<|message|>Reasoning.<|end|><|start|>assistant
<|channel|>commentary<|message|>Text before a call.<|end|><|start|>assistant
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
or, to end with text:  <|channel|>final<|message|>Text.<|return|>
"""

from dataclasses import dataclass
from typing import Any

from gateway.chat_formats.calls import NAME, Calls
from gateway.chat_formats.cursor import Cursor, IsSpelt, Malformed, Reading
from gateway.chat_formats.format import (
    ChatFormat,
    Function,
    Message,
    ReasoningTags,
    results_after_calls,
    text_as_reasoning,
    to_json,
)
from gateway.chat_formats.json_calls import read_arguments
from gateway.chat_formats.markup import Markup, Thinking
from gateway.chat_formats.parser import Parser
from gateway.chat_formats.rules import Rules

_START, _END, _ROLE = "<|start|>", "<|end|>", "assistant"
_CHANNEL, _CONSTRAIN, _MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
_FUNCTIONS = "functions."
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass
class _Header:
    channel: str = ""
    recipient: str = ""


def _read_header(cursor: Cursor, header: _Header) -> Reading[None]:
    """Fills in `header` as far as it gets. The recipient may stand before or after the channel."""
    yield from cursor.accept(_START + _ROLE)
    while not (yield from cursor.accept(_MESSAGE)):
        if (yield from cursor.accept(_CHANNEL)):
            header.channel = yield from cursor.run(NAME)
        elif (yield from cursor.accept("to=")):
            header.recipient = yield from cursor.run(NAME)
        elif (yield from cursor.accept(_CONSTRAIN)):
            yield from cursor.skip_space()
            yield from cursor.run(NAME)
        elif not header.channel:
            raise Malformed
        elif not (yield from cursor.accept("code")):
            yield from cursor.expect("json")


def _read_body_as_call(cursor: Cursor, calls: Calls, header: _Header) -> Reading[None]:
    if not header.recipient.startswith(_FUNCTIONS):  # such as the built-in browser
        raise Malformed
    calls.begin(header.recipient.removeprefix(_FUNCTIONS))
    yield from read_arguments(cursor, calls)


def _call_headers(name: str) -> list[str]:
    """Models write the first, and templates the last."""
    channel, recipient = f"{_CHANNEL}commentary", f" to={_FUNCTIONS}{name}"
    starts, types = (channel + recipient, recipient + channel), (f" {_CONSTRAIN}json", " json")
    return [start + type_ + _MESSAGE for start in starts for type_ in types]


class Harmony(ChatFormat):
    reasoning = ReasoningTags(
        f"{_CHANNEL}analysis{_MESSAGE}",
        _END,
        _START + _ROLE,
        channels=True,
        other_markers=_CONSTRAIN,
    )
    other_markers = _START + _END
    parallel = False  # <|call|> is an end token

    def write_call(self, call: Message) -> str:
        return _call_headers(call["function"]["name"])[0] + to_json(call["function"]["arguments"])

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from _read_header(cursor, header := _Header())
        yield from _read_body_as_call(cursor, calls, header)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        headers = " | ".join(map(rules.text, _call_headers(function.name)))
        return f"({headers}) {rules.json(function.schema)}"

    def history(self, messages: list[Message]) -> list[Message]:
        return [
            _with_thinking(turn) if turn["role"] == _ROLE else turn
            for turn in _one_call_a_turn(results_after_calls([*map(text_as_reasoning, messages)]))
        ]

    def variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The model knows three efforts, and always reasons."""
        effort = "none" if variables.get("enable_thinking") is False else "medium"
        effort = str(variables.get("reasoning_effort", effort))
        tools = variables["tools"] and [*map(_with_text_defaults, variables["tools"])]
        return variables | {"reasoning_effort": _EFFORTS.get(effort, effort), "tools": tools}


HARMONY = Harmony()


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Its templates write a turn's first call only, and name a result after the call before it."""
    groups: list[list[Message]] = []  # a turn, with the results that answer it
    waiting: dict[int, list[Message]] = {}  # the last turn's groups that have no result yet
    ids: dict[str, int] = {}
    for message in messages:
        if message["role"] == "tool" and waiting:
            index = ids.get(message.get("tool_call_id", ""), -1)
            waiting.pop(index if index in waiting else next(iter(waiting))).append(message)
            continue
        calls = message.get("tool_calls", [])
        ids = {call["id"]: index for index, call in enumerate(calls) if call["id"]}
        waiting = {
            index: [({"role": _ROLE, "content": ""} if index else message) | {"tool_calls": [call]}]
            for index, call in enumerate(calls)
        }
        groups += waiting.values() or [[message]]
    return [message for group in groups for message in group]


class _Unsearched(str):
    """Its templates refuse a text that spells a header. We tokenize that as text, so it is safe."""

    def __contains__(self, text: object) -> bool:
        return False


def _with_thinking(turn: Message) -> Message:
    thinking = {"thinking": _Unsearched(turn["reasoning"])} if "reasoning" in turn else {}
    return turn | thinking | {"content": _Unsearched(turn["content"])}


def _with_text_defaults(tool: Message) -> Message:
    """Its templates fail on the default of an enum or a oneOf, unless it is a string."""

    def mended(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": to_json(schema["default"])}
        return schema

    parameters = tool["function"]["parameters"]
    if isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {k: mended(v) for k, v in properties.items()}}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


class HarmonyParser(Parser):
    """The analysis channel is reasoning, and any other is text. A call ends the answer."""

    def __init__(self, markup: Markup, is_spelt: IsSpelt | None = None) -> None:
        super().__init__(markup, is_spelt)
        # Where the header starts, while one is expected.
        self._header_at = None if markup.thinking is Thinking.NEVER else 0

    def is_header(self, piece: str) -> bool:
        if piece in HARMONY.markers:
            return True
        if self._header_at is None:
            return False
        header = self._cursor.text[self._header_at :] + piece
        return header.lstrip().startswith((_START, _CHANNEL, "to="))

    def _answer(self) -> Reading[None]:
        cursor, written, ending = self._cursor, set[bool](), ""
        continued = self._markup.thinking is Thinking.NEVER  # the prompt has opened a final message
        header = None if continued else (yield from self._header())
        while not (header and (yield from self._ends_with_call(header))):
            self.is_reasoning = header is not None and header.channel == "analysis"
            put = self._put_reasoning if self.is_reasoning else self._put_text
            start, is_empty = cursor.at, header and (yield from cursor.accept(_END))
            cursor.at = start
            if not is_empty and (yield from cursor.peek()):
                put("\n\n" * (self.is_reasoning in written) if header else ending)
                written.add(self.is_reasoning)
            if not (yield from cursor.until([_END], put)):
                return
            # If no header follows, a text only quotes the marker.
            ending = (yield from cursor.through(_END)) * (not self.is_reasoning)
            self.is_reasoning = False
            header = yield from self._header()

    def _header(self) -> Reading[_Header | None]:
        """None if text comes in its place. One that breaks off gives what it has."""
        cursor, start, header = self._cursor, self._cursor.at, _Header()
        self._header_at = start
        try:
            yield from _read_header(cursor, header)
        except Malformed:
            if self._at_limit:
                cursor.at, header.recipient = len(cursor.text), ""
            elif not header.channel and _START not in cursor.text[start : cursor.at]:
                cursor.at = start
                return None
        finally:
            self._header_at = None
        return header

    def _ends_with_call(self, header: _Header) -> Reading[bool]:
        cursor, calls, start = self._cursor, self._calls, self._cursor.at
        try:
            yield from _read_body_as_call(cursor, calls, header)
        except Malformed:
            return self._give_up_call(start)
        calls.finish()
        self.done = True
        return True


def turn_grammar(rules: Rules, markup: Markup, calls: str, output: str, forced: bool) -> str:
    """`calls` and `output` are rules, or empty. With neither forced, the text is free."""
    free, continued = not (forced or output), markup.thinking is Thinking.NEVER
    text = output or rules.without(_END)
    to_next = rules.rule(f"{rules.through(_END)} {rules.text(_START + _ROLE)}")
    analysis, commentary, final, final_json = (
        rules.text(_CHANNEL + channel + _MESSAGE)
        for channel in ("analysis", "commentary", "final", f"final {_CONSTRAIN}json")
    )
    endings = [calls] if calls else []
    if not forced:
        endings.append(f"({final} | {final_json}) {text}")
    ending = rules.rule(" | ".join(endings))
    thought = rules.thought(_END, markup.thinking_budget)
    once = f"({analysis} {thought} {rules.text(_START + _ROLE)})?"
    if free:
        rest = f"(({analysis} | {commentary}) {to_next})* {ending}"
        if markup.thinking_budget is not None:
            rest = f"{once} ({commentary} {to_next})* {ending}"
        return f"{text} | {to_next} {rest}" if continued else rest
    if continued:
        return f"{rules.text(_END + _START + _ROLE)} {calls}" if forced else output
    return f"{once} {ending}"
