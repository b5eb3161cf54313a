"""Rewrites a client's JSON Schema into one that llguidance can enforce, and measures its cost."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import LLMatcher

from draftmesh.sampling.grammar import GrammarError, Grammars
from gateway.chat_formats import schemas
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.rules import ANY, literal

# Compiling is quadratic in an object's optional properties, and a mask is linear in them.
MAX_BRANCHES = 1024
# In one grammar. llguidance has 65,525 symbols, and needs up to six for each.
MAX_SUBSCHEMAS = 8192
_MAX_VISITS = 8 * MAX_SUBSCHEMAS

# The keywords whose values are schemas: one or a list of them, or a map of them by name.
_UNIONS = ("anyOf", "oneOf", "allOf")
_NESTING = {*_UNIONS, "items", "prefixItems", "additionalItems", "additionalProperties"}
_NAMING = {"properties", "patternProperties", "$defs", "definitions"}
_INSIDE = {*_NESTING, "patternProperties"} - {*_UNIONS}  # of items and of unlisted properties
_REFERABLE = {"$defs", "definitions", "$id", "$anchor"}

# Values with which a keyword rejects nothing.
_VACUOUS: dict[str, list[object]] = {
    "propertyNames": [True, {}, {"type": "string"}],
    "uniqueItems": [False],
    "minProperties": [0],
}
# The keywords that the chat formats read themselves. llguidance checks the others.
_VALUE_TYPES = {"required": list, "enum": list, "pattern": str}
_COUNTS = {
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "minContains", "maxContains"),
}
# JSON Schema's own. Any further name, such as pydantic's "path", is only an annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)
_TYPES = ("integer", *schemas.TYPES)
# The second of each pair describes what the first leaves, so it is too strict without it.
_COMPLEMENTS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


def simplified(schema: Schema, grammars: Grammars, strict: bool = True) -> Schema:
    """Allows the same values. What llguidance cannot enforce is left for it to refuse.

    Unless `strict`, a value may also fit several alternatives of a oneOf.
    """
    if size(schema) > MAX_SUBSCHEMAS:
        raise GrammarError(f"it has over {MAX_SUBSCHEMAS} properties and other subschemas")
    _check_branches(schema)

    def simplify(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if _allows_nothing(given):
            return False
        node = _constraints(given)
        is_union = "oneOf" in node and "anyOf" not in node
        if is_union and (not strict or _is_discriminated(_list(node, "oneOf"), schema)):
            node["anyOf"] = node.pop("oneOf")
        return _with_children(_fold_spent_patterns(node, grammars), simplify)

    if not isinstance(root := simplify(schema), dict):
        raise GrammarError("no value fits it")
    return root


def pruned(schema: Schema, compiles: Callable[[Schema], bool]) -> Schema:
    """Without the keywords that are not valid or cannot be enforced. All others stay."""
    referable = {k: schema[k] for k in schema.keys() & {*_NAMING, *_NESTING}}

    def prune(node: object) -> Schema | bool:
        if not isinstance(node, dict):
            return False if node is False else {}
        if _allows_nothing(node):
            return False
        own = _with_children(node, lambda child: False if child is False else {})
        faulty = _faulty({k: own[k] for k in own if k in schemas.CONSTRAINTS - {"$ref"}}, compiles)
        faulty |= {k for k in node.keys() & _NAMING if not isinstance(node[k], dict)}
        faulty |= {_COMPLEMENTS[keyword] for keyword in faulty & _COMPLEMENTS.keys()}
        reference = str(node.get("$ref"))
        if not reference.startswith("#") or schemas.target(reference, referable) is None:
            faulty.add("$ref")
        return _with_children({k: value for k, value in node.items() if k not in faulty}, prune)

    return root if isinstance(root := prune(schema), dict) else {}


def _faulty(node: Schema, compiles: Callable[[Schema], bool]) -> set[str]:
    """The keywords that keep it from compiling."""
    if compiles(node):
        return set()
    typed = {"type": node["type"]} if "type" in node and compiles({"type": node["type"]}) else {}
    good = {k: value for k, value in node.items() if compiles(typed | {k: value})}
    if compiles(good):
        return node.keys() - good.keys()
    # They contradict each other. An object or a list still keeps what describes its parts.
    parts = good.keys() & {"properties", "items"}
    return node.keys() - (parts and parts | typed.keys())


def outline(schema: Schema) -> Schema:
    """Only the names and types of an object's properties, and which are required."""
    properties = {
        name: {"type": each["type"]}
        if isinstance(each, dict) and each.get("type") in _TYPES
        else {}
        for name, each in _map(schema, "properties").items()
    }
    required = [name for name in _list(schema, "required") if isinstance(name, str)]
    return {"properties": properties, "required": required} if properties else {}


def size(schema: object) -> int:
    return 1 + sum(map(size, _children(schema)))


def _children(schema: object) -> Iterator[object]:
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in _NAMING and isinstance(value, dict):
            yield from value.values()
        elif keyword in _NESTING:
            yield from value if isinstance(value, list) else [value]
        elif keyword == "required" and isinstance(value, list):  # those that are not described
            yield from (True for name in value if str(name) not in _map(schema, "properties"))


def _map(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _with_children(node: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(node)
    for keyword, value in node.items():
        if keyword in _NAMING:
            changed[keyword] = {name: change(each) for name, each in _map(node, keyword).items()}
        elif keyword in _NESTING:
            changed[keyword] = [*map(change, value)] if isinstance(value, list) else change(value)
    return changed


def _allows_nothing(node: Schema) -> bool:
    return node.get("not") in ({}, True)  # zod writes an optional value as a union with this


def _count(keyword: str, value: Any) -> int:
    """To JSON Schema, 3.0 is an integer."""
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise GrammarError(f"a value of {keyword} is not valid JSON Schema")
    return int(value)


def _constraints(given: Schema) -> Schema:
    """Without annotations, and without keywords that reject nothing."""
    node: Schema = {
        keyword: _count(keyword, value) if keyword in _COUNTS else value
        for keyword, value in given.items()
        if keyword in schemas.CONSTRAINTS or keyword in _REFERABLE
        if value not in _VACUOUS.get(keyword, ())
        if value is not None or keyword == "const"  # some SDKs write an unset keyword as null
    }
    for keyword, kind in _VALUE_TYPES.items():
        if not isinstance(node.get(keyword, kind()), kind):
            raise GrammarError(f"a value of {keyword} is not valid JSON Schema")
    if not all(isinstance(name, str) for name in node.get("required", ())):
        raise GrammarError("a name in required is not a string")
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    return node


def _is_discriminated(branches: list[object], root: Schema) -> bool:
    """Whether a required property has other values in each branch, so that only one can fit."""
    resolved = [schemas.alternatives(branch, root) for branch in branches]
    if not resolved or any(len(each) != 1 or each[0].get("type") != "object" for each in resolved):
        return False
    objects = [each for [each] in resolved]
    for name in set.intersection(*({*map(str, _list(each, "required"))} for each in objects)):
        tags = [schemas.alternatives(_map(each, "properties").get(name), root) for each in objects]
        values = [value for tag in tags for value in schemas.listed_values(tag)]
        listed = all("enum" in each for tag in tags for each in tag)
        if listed and len({json.dumps(value) for value in values}) == len(values):
            return True
    return False


def _fold_spent_patterns(node: Schema, grammars: Grammars) -> Schema:
    """Moves a patternProperties entry that matches only listed names into those properties.

    llguidance would allow a comma for one more such property, and then have no key to allow.
    """

    def matches_some(pattern: str, texts: str) -> bool:
        try:
            grammars.check(f'start: KEY "."\nKEY: {schemas.pattern_terminal(pattern)} & {texts}')
        except GrammarError:
            return False
        return True

    properties, patterns = dict(_map(node, "properties")), dict(_map(node, "patternProperties"))
    if not (properties and patterns):
        return node
    if len(properties) * len(patterns) > MAX_BRANCHES:
        raise GrammarError("an object has too many patternProperties beside its properties")
    unlisted = f"{ANY} & ~({' | '.join(map(literal, properties))})"
    for pattern in [*filter(_is_supported, patterns)]:
        if not matches_some(pattern, unlisted):
            described = patterns.pop(pattern)
            for name in [name for name in properties if matches_some(pattern, literal(name))]:
                properties[name] = {"allOf": [properties[name], described]}
    rest = {keyword: value for keyword, value in node.items() if keyword != "patternProperties"}
    return rest | {"properties": properties} | ({"patternProperties": patterns} if patterns else {})


def _is_supported(pattern: object) -> bool:
    grammar = f"start: {schemas.pattern_terminal(str(pattern))}"
    return not LLMatcher.validate_grammar(grammar)


def _check_branches(root: Schema) -> None:
    """Counts the ways on from each place in a value, which the parser follows all at once.

    It would otherwise find that there are too many only when an answer gets there.
    """
    places: list[list[Any]] = [[root]]  # each is the schemas that may describe the value there
    seen, visits = set(), 0
    while places:
        waiting, nodes = places.pop(), dict[int, Schema]()
        while waiting:
            visits += 1
            if isinstance(node := waiting.pop(), dict) and id(node) not in nodes:
                nodes[id(node)] = node
                waiting += [branch for union in _UNIONS for branch in _list(node, union)]
                waiting += [schemas.target(node["$ref"], root)] if "$ref" in node else []
        if visits > _MAX_VISITS:
            raise GrammarError("its references and unions combine in too many ways")
        if (place := frozenset(nodes)) in seen:
            continue
        seen.add(place)
        branches, inner = 0, defaultdict[object, list[Any]](list)
        for node in nodes.values():
            optional = _map(node, "properties").keys() - map(str, _list(node, "required"))
            listed = [*_list(node, "enum"), node.get("const")]  # its scalars make one terminal
            branches += sum(isinstance(value, dict | list) for value in listed)
            branches += len(optional) or not node.keys() & {"const", "enum"}
            for name, each in _map(node, "properties").items():
                inner[name].append(each)
            inner[None] += _children({k: node[k] for k in node.keys() & _INSIDE})
        if branches > MAX_BRANCHES:
            raise GrammarError(
                f"a value in it has over {MAX_BRANCHES} optional properties and alternatives"
            )
        places += inner.values()
