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
_MAX_BOUND = 2**63

# The keywords whose values are schemas: one or a list of them, or a map of them by name.
_UNIONS = ("anyOf", "oneOf", "allOf")
_NESTING = {*_UNIONS, "items", "prefixItems", "additionalItems", "additionalProperties"}
_NAMING = {"properties", "patternProperties", "$defs", "definitions"}
_INSIDE = {*_NESTING, "patternProperties"} - {*_UNIONS}  # of items and of unlisted properties
_REFERABLE = {"$defs", "definitions", "$id", "$anchor"}

_UNSUPPORTED = frozenset(
    """not if then else contains minContains maxContains uniqueItems propertyNames dependencies
    dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties minProperties
    maxProperties $dynamicRef $recursiveRef""".split()  # noqa: SIM905 - a list would take 17 lines
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Values with which a keyword rejects nothing.
_VACUOUS: dict[str, list[object]] = {
    "propertyNames": [True, {}, {"type": "string"}],
    "uniqueItems": [False],
    "minProperties": [0],
}
# The keywords that the chat formats read themselves. llguidance checks the others.
_VALUE_TYPES = {"required": list, "enum": list, "pattern": str, "minLength": int, "maxLength": int}
_FORMATS_ENFORCED = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
# JSON Schema's others. Any further name, such as pydantic's "path", is only an annotation.
_FORMATS_UNSUPPORTED = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)


def exact(schema: Schema, grammars: Grammars) -> Schema:
    """Allows the same values. What llguidance cannot enforce is left for it to refuse."""
    if size(schema) > MAX_SUBSCHEMAS:
        raise GrammarError(f"it has over {MAX_SUBSCHEMAS} properties and other subschemas")
    _check_branches(schema)
    return _rewrite_root(schema, lambda node: _simplify(node, schema, grammars))


def loosened(schema: Schema, grammars: Grammars) -> Schema:
    """Without the keywords that llguidance cannot enforce."""
    return _rewrite_root(exact(schema, grammars), _loosen)


def outline(schema: Schema) -> Schema:
    """Only the names of an object's properties, and which are required."""
    properties: Schema = {name: {} for name in _map(schema, "properties")}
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


def _rewrite_root(schema: Schema, change: Callable[[Schema], Schema | bool]) -> Schema:
    def rewrite(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(rewrite, node)]
        if not isinstance(node, dict) or isinstance(node := change(node), bool):
            return node
        nested = {keyword: rewrite(node[keyword]) for keyword in node.keys() & _NESTING}
        for keyword in node.keys() & _NAMING:
            nested[keyword] = {name: rewrite(each) for name, each in _map(node, keyword).items()}
        return node | nested

    if not isinstance(rewritten := rewrite(schema), dict):
        raise GrammarError("no value fits it")
    return rewritten


def _simplify(given: Schema, root: Schema, grammars: Grammars) -> Schema | bool:
    if given.get("not") in ({}, True):  # zod writes an optional value as a union with this
        return False
    for keyword, kind in _VALUE_TYPES.items():
        if not isinstance(given.get(keyword, kind()), kind):
            raise GrammarError(f"a value of {keyword} is not valid JSON Schema")
    if not all(isinstance(name, str) for name in given.get("required", ())):
        raise GrammarError("a name in required is not a string")
    node = {
        keyword: value
        for keyword, value in given.items()
        if keyword in schemas.CONSTRAINTS or keyword in _REFERABLE
        if value not in _VACUOUS.get(keyword, ())
    }
    if node.get("format") not in (*_FORMATS_ENFORCED, *_FORMATS_UNSUPPORTED):
        node.pop("format", None)
    if "anyOf" not in node and _is_discriminated(_list(node, "oneOf"), root):
        node["anyOf"] = node.pop("oneOf")
    return _fold_spent_patterns(node, grammars)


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


def _loosen(given: Schema) -> Schema:
    dropped = set(_UNSUPPORTED)
    if "pattern" in given and not _is_supported(given["pattern"]):
        dropped.add("pattern")
    if not all(map(_is_supported, _map(given, "patternProperties"))):
        dropped |= {"patternProperties", "additionalProperties"}
    if given.get("format") in _FORMATS_UNSUPPORTED:
        dropped.add("format")
    if not str(given.get("$ref")).startswith("#"):
        dropped.add("$ref")
    for bound in _BOUNDS:
        if isinstance(value := given.get(bound), int | float) and abs(value) >= _MAX_BOUND:
            dropped.add(bound)
    node = {keyword: value for keyword, value in given.items() if keyword not in dropped}
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    return node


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
