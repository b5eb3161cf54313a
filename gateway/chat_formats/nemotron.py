"""Nemotron-H and Nemotron Nano 2. Nemotron 3 writes calls as Qwen3-Coder does.

<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]</TOOLCALL>
"""

from gateway.chat_formats.json_formats import JsonObjectFormat


class Nemotron(JsonObjectFormat):
    calls_begin, separator, calls_end = "<TOOLCALL>[", ", ", "]</TOOLCALL>"


NEMOTRON = Nemotron()
