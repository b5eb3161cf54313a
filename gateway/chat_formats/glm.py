"""GLM-4.5 and 4.6. GLM-4.7 writes the same without the line breaks.

<tool_call>f
<arg_key>city</arg_key>
<arg_value>Oslo</arg_value>
</tool_call>
"""

from gateway.chat_formats.format import ReasoningTags
from gateway.chat_formats.tagged import TaggedFormat


class Glm47(TaggedFormat):
    call_begin, after_arguments = "<tool_call>", "</tool_call>"
    before_key, after_key, value_end = "<arg_key>", "</arg_key><arg_value>", "</arg_value>"
    reasoning = ReasoningTags(gap="")


class Glm45(Glm47):
    separator = after_name = after_value = "\n"
    after_key = "</arg_key>\n<arg_value>"
    reasoning = ReasoningTags(gap="\n")


GLM45, GLM47 = Glm45(), Glm47()
