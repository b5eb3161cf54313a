"""DeepSeek. Between its markers, V3.1 writes a call in the first form, and V3 and R1 in the second.

f SEP {"a": 1}
function SEP f
```json
{"a": 1}
```
"""

# ruff: noqa: RUF001 - the markers are spelt with full-width bars
from gateway.chat_formats.format import Message
from gateway.chat_formats.json_formats import NameFirstFormat

_SEP = "<｜tool▁sep｜>"


class DeepSeekV31(NameFirstFormat):
    calls_begin, calls_end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call_begin, call_end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    other_openings = (call_begin,)
    after_name = _SEP

    def history(self, messages: list[Message]) -> list[Message]:
        """Its templates disagree on whether arguments are text or objects, and some drop the calls
        of a turn that has content. All of them write the content."""
        return [self.calls_in_content(message) for message in messages]


class DeepSeekV3(DeepSeekV31):
    before_name, after_name = f"function{_SEP}", "\n```json\n"
    call_end, separator = "\n```<｜tool▁call▁end｜>", "\n"


DEEPSEEK_V3, DEEPSEEK_V31 = DeepSeekV3(), DeepSeekV31()
