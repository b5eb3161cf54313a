"""DeepSeek. Between its markers, V3.1 writes a call in the first form, and V3 and R1 in the second.

f SEP {"a": 1}
function SEP f
```json
{"a": 1}
```
"""

# ruff: noqa: RUF001 - the markers are spelt with full-width bars
from gateway.chat_formats.calls import NAME, Calls
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.format import ChatFormat, Function, Message, to_json
from gateway.chat_formats.json_calls import read_arguments
from gateway.chat_formats.rules import Rules

_SEP = "<｜tool▁sep｜>"


class DeepSeekV31(ChatFormat):
    calls_begin, calls_end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call_begin, call_end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    other_openings = (call_begin,)
    before_name, after_name = "", _SEP

    def write_call(self, call: Message) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return f"{self.before_name}{name}{self.after_name}{to_json(arguments)}"

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect(self.before_name)
        yield from cursor.skip_space()
        name = yield from cursor.run(NAME)
        yield from cursor.expect(self.after_name)
        calls.begin(name)
        yield from read_arguments(cursor, calls)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        head = rules.text(self.before_name + function.name + self.after_name)
        return f"{head} {rules.json(function.schema)}"

    def history(self, messages: list[Message]) -> list[Message]:
        """Its templates disagree on whether arguments are text or objects, and some drop the calls
        of a turn that has content. All of them write the content."""
        return [self.calls_in_content(message) for message in messages]


class DeepSeekV3(DeepSeekV31):
    before_name, after_name = f"function{_SEP}", "\n```json\n"
    call_end, separator = "\n```<｜tool▁call▁end｜>", "\n"


DEEPSEEK_V3, DEEPSEEK_V31 = DeepSeekV3(), DeepSeekV31()
