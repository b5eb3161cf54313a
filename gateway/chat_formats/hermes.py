"""Hermes, Qwen 2.5 and 3, Granite 4, and any model whose template knows nothing of tools.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from gateway.chat_formats.json_formats import JsonObjectFormat


class Hermes(JsonObjectFormat):
    call_begin, call_end, separator = "<tool_call>\n", "\n</tool_call>", "\n"

    def example(self) -> str:
        return f'{self.call_begin}{{"name": NAME, "arguments": ARGUMENTS}}{self.call_end}'


HERMES = Hermes()
