"""The bases of the formats whose arguments are a JSON object."""

from gateway.chat_formats.calls import NAME, Calls
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.format import ChatFormat, Function, Message, to_json
from gateway.chat_formats.json_calls import read_arguments, read_call_object
from gateway.chat_formats.rules import Rules, literal


class JsonObjectFormat(ChatFormat):
    """A CALL is one object, with the name and the arguments."""

    arguments_key = "arguments"

    def write_call(self, call: Message) -> str:
        function = call["function"]
        return to_json({"name": function["name"], self.arguments_key: function["arguments"]})

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        return read_call_object(cursor, calls)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        head = literal(f'{{"name": "{function.name}", "{self.arguments_key}": ')
        return f'{head} {rules.json(function.schema)} "}}"'


class NameFirstFormat(ChatFormat):
    """A CALL is  before_name NAME after_name ARGUMENTS"""

    before_name = after_name = ""

    def write_call(self, call: Message) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return f"{self.before_name}{name}{self.after_name}{to_json(arguments)}"

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect(self.before_name)
        yield from cursor.skip_space()
        name = yield from self.read_name(cursor)
        yield from cursor.expect(self.after_name)
        calls.begin(name)
        yield from read_arguments(cursor, calls)

    def read_name(self, cursor: Cursor) -> Reading[str]:
        return cursor.run(NAME)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        head = rules.text(self.before_name + function.name + self.after_name)
        return f"{head} {rules.json(function.schema)}"
