"""Llama 3.1 to 3.3. With no marker, calls are recognized only at the start of the answer.

{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}
"""

from gateway.chat_formats.format import Message
from gateway.chat_formats.json_formats import JsonObjectFormat


class Llama3(JsonObjectFormat):
    arguments_key = "parameters"
    separator = "; "

    def history(self, messages: list[Message]) -> list[Message]:
        """Its templates refuse a turn of several calls, so each gets a turn of its own."""
        turns: list[Message] = []
        for message in messages:
            each = [message | {"tool_calls": [call]} for call in message.get("tool_calls", [])]
            turns += each or [message]
        return turns


LLAMA3 = Llama3()
