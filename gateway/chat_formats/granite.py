"""Granite 3.

<think>...</think><response>...</response>
<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]
"""

from gateway.chat_formats.format import ReasoningTags
from gateway.chat_formats.json_formats import JsonObjectFormat


class Granite(JsonObjectFormat):
    calls_begin, separator, calls_end = "<|tool_call|>[", ", ", "]"
    other_openings = ("<tool_call>[", "[")  # Granite 3.1 spells its own marker, or leaves it out
    reasoning = ReasoningTags(answer_begin="<response>", answer_end="</response>")


GRANITE = Granite()
