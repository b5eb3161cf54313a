"""Reads a tool's JSON Schema, for grammars and for the formats that write arguments one by one."""

from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark

from draftmesh.sampling.grammar import GrammarError
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.rules import ANY

# The keywords that can reject a value. All others are annotations.
CONSTRAINTS = frozenset(
    """type enum const multipleOf maximum exclusiveMaximum minimum exclusiveMinimum maxLength
    minLength pattern format items prefixItems additionalItems unevaluatedItems maxItems minItems
    uniqueItems contains maxContains minContains properties patternProperties additionalProperties
    unevaluatedProperties propertyNames maxProperties minProperties required dependencies
    dependentRequired dependentSchemas allOf anyOf oneOf not if then else $ref $dynamicRef
    $recursiveRef""".split()  # noqa: SIM905 - a list would take 40 lines
)
TYPES = ("object", "array", "string", "number", "boolean", "null")
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_VISITS = 256  # references can form a cycle, or fan out without end


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def alternatives(schema: object, root: Schema, exact: bool = False) -> list[Schema]:
    """Resolves references and unions into schemas that each have an enum, one type, or neither.

    A branch's keyword replaces one beside the union. With `exact`, that is a GrammarError.
    """
    found, waiting = [], [schema]
    for _ in range(_MAX_VISITS):
        if not waiting:
            break
        each = waiting.pop(0)
        if not isinstance(each, dict):
            found += [] if each is False else [Schema()]
        elif (split := _split(each, root, exact)) is None:
            found.append(each)
        else:
            waiting += split
    return found


def of_property(schema: Schema, key: str) -> list[Schema]:
    """The alternatives for one argument's value."""
    described = []
    for whole in alternatives(schema, schema):
        properties = whole.get("properties")
        own = properties.get(key) if isinstance(properties, dict) else None
        described.append(own or whole.get("additionalProperties"))
    return alternatives({"anyOf": described}, schema)


def listed_values(choices: list[Schema]) -> list[object]:
    return [v for each in choices if isinstance(each.get("enum"), list) for v in each["enum"]]


def types(choices: list[Schema]) -> set[str]:
    """Empty if the schemas do not say. An integer counts as a number."""
    named = {str(each["type"]).replace("integer", "number") for each in choices if "type" in each}
    return named | set(map(type_of, listed_values(choices)))


def detached(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, in which references still find their targets."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(each) for each in value]
        if not isinstance(value, dict):
            return value
        copy = {key: moved(each) for key, each in value.items()}
        if isinstance(value.get("$ref"), str):
            copy["$ref"] = value["$ref"].replace("#", "#/$defs/root", 1)
        return copy

    copy: Schema = moved(part)
    return part if copy == part else copy | {"$defs": {"root": moved(root)}}


def _split(schema: Schema, root: Schema, exact: bool) -> list[object] | None:
    """One step of `alternatives`; None if there is nothing to resolve."""
    keyword, parts = "", list[object]()
    if "$ref" in schema:
        keyword, parts = "$ref", [target(schema["$ref"], root)]
    elif "const" in schema:
        keyword, parts = "const", [{"enum": [schema["const"]]}]
    elif isinstance(schema.get("type"), list) and "enum" not in schema:
        keyword, parts = "type", [{"type": each} for each in schema["type"]]
    for union in ("anyOf", "oneOf", "allOf"):
        listed = schema.get(union)
        if not keyword and isinstance(listed, list) and (union != "allOf" or len(listed) == 1):
            keyword, parts = union, listed
    rest = {key: value for key, value in schema.items() if key != keyword}
    given = (item for part in parts if isinstance(part, dict) for item in part.items())
    replaced = (name for name, value in given if rest.get(name, value) != value)
    if exact and (name := min(CONSTRAINTS.intersection(replaced), default="")):
        raise GrammarError(f"the call format of this model cannot combine two of {name}")
    return [rest | p if isinstance(p, dict) else p for p in parts] if keyword else None


def target(reference: object, root: Schema) -> Any:
    """What a $ref's JSON pointer names, or None."""
    found: Any = root
    for step in unquote(str(reference)).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


def pattern_terminal(pattern: str) -> str:
    """For a grammar. A schema's pattern matches anywhere, unless it is anchored."""
    before, after = ANY * (not pattern.startswith("^")), ANY * (not pattern.endswith("$"))
    return f"({before} /{regex_to_lark(pattern or '.*', 'dw')}/ {after})"
