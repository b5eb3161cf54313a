"""Writes Gemma 4's notation for a value, and the grammar of the values that fit a schema."""

import json
import re
from collections.abc import Iterable

from draftmesh.sampling.grammar import GrammarError
from gateway.chat_formats import bare_values, schemas
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.format import Function, to_json
from gateway.chat_formats.rules import Rules, literal

QUOTE = '<|"|>'
CALL_MARKERS = "<|tool_call>", "<tool_call|>"
IN_KEY = r"[^:,<>{}\n]"
_EDGE_OF_KEY = r"""[^:,<>{}\s"']"""
_BARE_KEY = f"{_EDGE_OF_KEY}({IN_KEY}*{_EDGE_OF_KEY})?"
_NUMBER_KEYWORDS = {"multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS = {
    *bare_values.OBJECT_KEYWORDS,
    *bare_values.STRING_KEYWORDS,
    *_NUMBER_KEYWORDS,
    *("enum", "items", "prefixItems", "minItems", "maxItems"),
}


def _in_order(keys: Iterable[str]) -> list[str]:
    """Its templates sort keys, in tools and in calls, so that is the order the model knows."""
    return sorted(keys, key=str.lower)


def _write_key(key: str) -> str:
    return f"{key if re.fullmatch(_BARE_KEY, key) else write_value(key)}:"


def write_value(value: object) -> str:
    if isinstance(value, dict):
        members = (_write_key(key) + write_value(value[key]) for key in _in_order(value))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(write_value, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else to_json(value)


class Values:
    """Has a rule for each subschema, so that references can form cycles."""

    def __init__(self, rules: Rules, function: Function) -> None:
        self._rules, self._root, self._strict = rules, function.schema, function.strict
        self._names: dict[str, str] = {}  # by the subschema's JSON
        self._undefined: list[tuple[str, object]] = []

    def grammar(self) -> str:
        """A rule for the function's arguments."""
        start = self._rule(self._root)
        while self._undefined:
            name, schema = self._undefined.pop()
            self._rules.define(name, self._choices(schema))
        return start

    def _rule(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._rules.declare()
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _choices(self, schema: object) -> str:
        rules, bodies, texts = self._rules, list[str](), list[str]()
        for each in schemas.alternatives(schema, self._root, self._strict):
            if self._strict:
                bare_values.require_only(_KEYWORDS, each)
            if "enum" in each:
                texts += [literal(value) for value in each["enum"] if isinstance(value, str)]
                bodies += [rules.text(write_value(v)) for v in each["enum"] if type(v) is not str]
                continue
            for kind in [each["type"]] if "type" in each else schemas.TYPES:
                if kind == "string":
                    texts.append(rules.terminal(bare_values.string_terminal(each, self._strict)))
                elif kind == "object":
                    bodies.append(f'"{{" {self._members(each)} "}}"')
                elif kind == "array":
                    bodies.append(f'"[" {self._items(each)} "]"')
                else:
                    bounds = {name: each[name] for name in sorted(each.keys() & _NUMBER_KEYWORDS)}
                    bodies.append(rules.json({"type": kind} | bounds))
        if texts:
            text = rules.without(QUOTE, *CALL_MARKERS, text=rules.terminal(" | ".join(texts)))
            bodies.append(f"{rules.text(QUOTE)} {rules.through(QUOTE, text)}")
        if not bodies:
            raise GrammarError("a property allows no value")
        return " | ".join(bodies)

    def _members(self, schema: Schema) -> str:
        """Goes backwards, with what may follow a member (`rest`) and what may come first."""
        rules, first, rest = self._rules, "", ""
        properties, required = schema.get("properties", {}), set(schema.get("required", []))
        keys = _in_order(dict.fromkeys([*properties, *schema.get("required", [])]))
        if (others := schema.get("additionalProperties", not keys)) is not False:
            listed = "".join(f" & ~{literal(key)}" for key in keys)
            key = rules.terminal(f'(/{_BARE_KEY}/{listed}) ":"')
            rest = f'("," {key} {self._rule(others)})*'
            first = f"({key} {self._rule(others)} {rest})?"
        for key in reversed(keys):
            described = properties.get(key, schema.get("additionalProperties", True))
            if described is False and key not in required:
                continue
            member = f"{rules.text(_write_key(key))} {self._rule(described)}"
            if key in required:
                first, rest = f"{member} {rest}", rules.rule(f'"," {member} {rest}')
            else:
                first = rules.rule(f"{member} {rest} | {first}")
                rest = rules.rule(f'("," {member})? {rest}')
        return first

    def _items(self, schema: Schema) -> str:
        leading, others = schema.get("prefixItems", []), schema.get("items", True)
        if not isinstance(leading, list) or isinstance(others, list):
            raise GrammarError("the call format of this model needs a tuple as prefixItems")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if others is False:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            raise GrammarError("no list fits its minItems")
        # The first item is always written out, since it has no comma.
        leading, tail = (leading or [others])[:most], ""
        if most is None or most > len(leading):
            more = "" if most is None else most - len(leading)
            tail = f'("," {self._rule(others)}){{{max(0, least - len(leading))},{more}}}'
        for index, item in reversed([*enumerate(leading)]):
            comma = '","' if index else ""
            tail = self._rules.rule(f"{comma} {self._rule(item)} {tail}") + "?" * (index >= least)
        return tail
