"""MiniMax-M2, and DeepSeek-V3.2, whose tags start with a token of their own and name strings.

<minimax:tool_call>
<invoke name="f">
<parameter name="city">Oslo</parameter>
</invoke>
</minimax:tool_call>
"""

from gateway.chat_formats.format import Message, ReasoningTags, results_after_calls
from gateway.chat_formats.tagged import TaggedFormat

_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


class MiniMaxM2(TaggedFormat):
    calls_begin, calls_end = "<minimax:tool_call>\n", "\n</minimax:tool_call>"
    call_begin, after_name, after_arguments = '<invoke name="', '">\n', "</invoke>"
    before_key, after_key, value_end = '<parameter name="', '">', "</parameter>"
    separator = after_value = "\n"
    key_character = r'[^<>\n"]'

    def history(self, messages: list[Message]) -> list[Message]:
        return super().history(results_after_calls(messages))


class DeepSeekV32(MiniMaxM2):
    calls_begin, calls_end = f"<{_DSML}function_calls>\n", f"\n</{_DSML}function_calls>"
    call_begin, after_arguments = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
    before_key, after_key, value_end = f'<{_DSML}parameter name="', '"', f"</{_DSML}parameter>"
    before_string, before_json = ' string="true">', ' string="false">'
    reasoning = ReasoningTags(gap="")


MINIMAX_M2, DEEPSEEK_V32 = MiniMaxM2(), DeepSeekV32()
