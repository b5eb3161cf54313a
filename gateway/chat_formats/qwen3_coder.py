"""Qwen3-Coder, and Qwen 3.5.

<tool_call>
<function=f>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from gateway.chat_formats.tagged import TaggedFormat


class Qwen3Coder(TaggedFormat):
    call_begin, call_end, separator = "<tool_call>\n", "\n</tool_call>", "\n"
    before_name, after_name, after_arguments = "<function=", ">\n", "</function>"
    before_key, after_key = "<parameter=", ">"
    value_end, padding, after_value = "</parameter>", "\n", "\n"


QWEN3_CODER = Qwen3Coder()
