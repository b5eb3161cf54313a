"""The base of the formats that put each argument between tags.

A string is written bare and any other value as JSON, so only the schema tells "1" from 1.
"""

import json
import re

from draftmesh.sampling.grammar import GrammarError
from gateway.chat_formats import bare_values, schemas
from gateway.chat_formats.calls import NAME, Calls, Schema
from gateway.chat_formats.cursor import Cursor, Malformed, Put, Reading
from gateway.chat_formats.format import ChatFormat, Function, Message, to_json
from gateway.chat_formats.json_calls import mended_json
from gateway.chat_formats.rules import Rules, literal


class TaggedFormat(ChatFormat):
    """A CALL is

    NAME after_name  ARGUMENT ...  after_arguments

    and an ARGUMENT is

    before_key KEY after_key  padding VALUE padding  value_end after_value

    Where a format says which values are strings, `before_string` or `before_json` precedes each.
    """

    after_name = after_arguments = ""
    before_key = after_key = padding = value_end = after_value = ""
    before_string = before_json = ""
    key_character = r"[^<>\n]"

    def write_call(self, call: Message) -> str:
        function = call["function"]
        text = function["name"] + self.after_name
        for key, value in function["arguments"].items():
            is_string = isinstance(value, str)
            written = self.before_string + value if is_string else self.before_json + to_json(value)
            text += f"{self.before_key}{key}{self.after_key}{self.padding}{written}"
            text += self.padding + self.value_end + self.after_value
        return str(text + self.after_arguments)

    def history(self, messages: list[Message]) -> list[Message]:
        return [*map(bare_values.with_object_arguments, messages)]

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip_space()
        name = yield from cursor.run(NAME)
        yield from cursor.expect(self.after_name)
        schema, separator = calls.begin(name), ""
        calls.put("{")
        while (yield from cursor.accept(self.before_key)):
            key = yield from cursor.run(re.compile(f"{self.key_character}*"))
            yield from cursor.expect(self.after_key)
            called_string = bool(self.before_string) and (
                yield from cursor.accept(self.before_string)
            )
            if not called_string:
                yield from cursor.expect(self.before_json)
            head, choices = f"{separator}{to_json(key)}: ", schemas.of_property(schema, key)
            types = schemas.types(choices)
            if types == {"string"} or (called_string and "string" in (types or {"string"})):
                calls.put(head + '"')
                yield from self._read_value(cursor, lambda text: calls.put(to_json(text)[1:-1]))
                calls.put('"')
            else:
                pieces: list[str] = []
                yield from self._read_value(cursor, pieces.append)
                if not (text := "".join(pieces)).strip() and types and "string" not in types:
                    continue  # the model's way to give no value
                calls.put(head + _as_json(text, choices))
            separator = ", "
        yield from cursor.expect(self.after_arguments)

    def _read_value(self, cursor: Cursor, put: Put) -> Reading[None]:
        yield from cursor.accept_exactly(self.padding)
        # A value that lacks its end tag must not run on into the next argument or call.
        endings = [self.value_end, self.before_key, self.after_arguments]
        ending, start = (yield from cursor.until(endings, put)), cursor.at
        if ending not in (self.value_end, self.after_arguments):
            raise Malformed
        space = (yield from cursor.through(ending)).removesuffix(ending)
        if ending == self.after_arguments:
            # The last value may lack its end tag, if the call does end here.
            yield from self._expect_end_of_call(cursor)
            cursor.at = start
        put(space.removesuffix(self.padding))

    def _expect_end_of_call(self, cursor: Cursor) -> Reading[None]:
        for tag in filter(None, (self.call_end, self.calls_end, self.call_begin)):
            if (yield from cursor.accept(tag)):
                return
        yield from cursor.skip_space()
        if (yield from cursor.peek()):
            raise Malformed

    def call_grammar(self, rules: Rules, function: Function) -> str:
        choices = schemas.alternatives(function.schema, function.schema, function.strict)
        [schema, *others] = choices or [{}]
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if function.strict:
            bare_values.require_only(
                bare_values.OBJECT_KEYWORDS, function.schema if others else schema
            )
        arguments = []
        for key in dict.fromkeys([*properties, *required]):
            described = properties.get(key, schema.get("additionalProperties", {}))
            if described is False and key not in required:
                continue
            value = self._value_grammar(rules, function, described)
            argument = f"{rules.text(self.before_key + key + self.after_key)} {value}"
            arguments.append(argument if key in required else f"({argument})?")
        if not arguments and schema.get("additionalProperties") is not False:
            value = self._value_grammar(rules, function, schema.get("additionalProperties", {}))
            name = f"/{self.key_character}+/"
            key = f"{rules.text(self.before_key)} {name} {rules.text(self.after_key)}"
            arguments.append(f"({key} {value})*")
        head = rules.text(function.name + self.after_name)
        return " ".join([head, *arguments, rules.text(self.after_arguments)])

    def _value_grammar(self, rules: Rules, function: Function, schema: object) -> str:
        ending = self.padding + self.value_end
        bodies: list[str] = []
        texts: list[str] = []
        for each in schemas.alternatives(schema, function.schema, function.strict):
            if "enum" in each:
                for value in each["enum"]:
                    if self.before_json and not isinstance(value, str):
                        bodies.append(rules.text(self.before_json + to_json(value) + ending))
                    else:
                        texts.append(literal(value if isinstance(value, str) else to_json(value)))
            elif each.get("type", "string") == "string":
                if function.strict:
                    bare_values.require_only(bare_values.STRING_KEYWORDS, each)
                texts.append(rules.terminal(bare_values.string_terminal(each, function.strict)))
            else:
                whole = schemas.detached(each, function.schema)
                bodies.append(
                    f"{rules.text(self.before_json)} {rules.json(whole)} {rules.text(ending)}"
                )
        if texts:
            choices = rules.terminal(" | ".join(texts))
            text = rules.without(self.before_key, self.after_arguments, text=choices)
            bodies.append(f"{rules.text(self.before_string)} {rules.through(ending, text)}")
        if not bodies:
            raise GrammarError("a property allows no value")
        value = rules.rule(" | ".join(bodies))
        return f"{rules.text(self.padding)} {value} {rules.text(self.after_value)}"


def _as_json(text: str, choices: list[Schema]) -> str:
    """The text as a value of a type that the schemas allow, or else as a string."""
    value = mended_json(bare_values.PYTHON_WORDS.get(text.strip(), text))
    types = schemas.types(choices)
    if value and text not in schemas.listed_values(choices):
        # An integer's digits are not parsed: Python refuses too many of them.
        kind = schemas.type_of(json.loads(value, parse_int=float))
        if kind != "string" and (kind in types or "string" not in types):
            return value
    return to_json(text)
