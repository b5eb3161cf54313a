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
    call_begin, call_end, separator = "<tool_call>\n<function=", "\n</tool_call>", "\n"
    other_openings = ("<function=",)  # these models often leave out the first tag
    after_name, after_arguments = ">\n", "</function>"
    before_key, after_key = "<parameter=", ">"
    value_end, padding, after_value = "</parameter>", "\n", "\n"

    def openings_after(self, text: str) -> tuple[str, ...]:
        """The short one is text in a code span, and after a first tag that opened no call."""
        is_quoted = text.endswith("`") or text.rstrip().endswith("<tool_call>")
        return self.openings[:1] if is_quoted else self.openings


QWEN3_CODER = Qwen3Coder()
