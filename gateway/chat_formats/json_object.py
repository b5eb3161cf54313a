"""The base of the formats whose call is one JSON object, with the name and the arguments."""

from gateway.chat_formats.calls import Calls
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.format import ChatFormat, Function, Message, to_json
from gateway.chat_formats.json_calls import read_call_object
from gateway.chat_formats.rules import Rules, literal


class JsonObjectFormat(ChatFormat):
    arguments_key = "arguments"

    def write_call(self, call: Message) -> str:
        function = call["function"]
        return to_json({"name": function["name"], self.arguments_key: function["arguments"]})

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        return read_call_object(cursor, calls)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        head = literal(f'{{"name": "{function.name}", "{self.arguments_key}": ')
        return f'{head} {rules.json(function.schema)} "}}"'
