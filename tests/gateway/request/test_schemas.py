"""Schemas as pydantic and zod write them, and schemas at llguidance's limits."""

import datetime
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.grammar import GrammarError, Grammars, allowed_tokens
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.chat_formats import GEMMA4, HERMES, QWEN3_CODER
from gateway.chat_formats.markup import Markup
from gateway.errors import InvalidRequest
from gateway.request.grammar import write_grammar
from support.chat_templates import chat_with

each_format = pytest.mark.parametrize(
    "chat_format", [HERMES, QWEN3_CODER, GEMMA4], ids=["json", "tagged", "gemma4"]
)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tree(pydantic.BaseModel):
    label: str = pydantic.Field("", max_length=2)
    children: list["Tree"] = []


def of_type(annotation):
    return pydantic.create_model("Arguments", x=(annotation, ...)).model_json_schema()


def of_value(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def wide(count):
    properties = {f"p{number}": {"type": "boolean"} for number in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


# A schema, a value of x that fits, and one that does not.
ENFORCED = [
    (of_type(pathlib.Path), "/tmp", None),
    (of_type(datetime.datetime), "2024-05-31T23:00:00Z", "2024-06-31T23:00:00Z"),
    (of_type(uuid.UUID), str(uuid.UUID(int=1)), "1"),
    (of_type(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {}),
    (of_value({"type": "string", "format": "email"}), "a.b@example.org", "a"),
    (of_value({"type": "string", "format": "uri"}), "https://example.org/a?b=1", "a b"),
    (of_value({"anyOf": [{"not": {}}, {"type": "boolean"}]}), True, 1),
    (of_value({"type": "object", "propertyNames": {"type": "string"}}), {"a": 1}, []),
    (of_type(Tree), {"children": [{"label": "ab"}]}, {"children": [{"label": "abc"}]}),
    (of_type(tuple[int, str]), [1, "a"], [1, "a", 2]),
    (of_type(pydantic.conlist(int, min_length=2, max_length=3)), [1, 2, 3], [1]),
    (of_type(pydantic.conlist(int, max_length=2)), [], [1, 2, 3]),
    (of_type(dict[str, pydantic.PositiveInt]), {"a b": 1, "c": 2}, {"a": 0}),
    (of_value({"required": ["a:b"], "type": "object"}), {"a:b": [None, {"c": 1.5}]}, {}),
]
# The same, and what the refusal of a strict tool names.
LOOSENED = [
    (of_type(set[int]), [1, 2], ["a"], "uniqueItems"),
    (of_type(dict[Literal["a", "b"], int]), {"a": 1}, {"a": "b"}, "propertyNames"),
    (of_value({"type": "string", "pattern": "^(?!-).*", "maxLength": 2}), "ab", "abc", "look-"),
    (of_value({"oneOf": [{"type": "integer"}, {"type": "number"}]}), 1.5, "a", "oneOf"),
]


@pytest.fixture(scope="module")
def vocabulary(target):
    return Vocabulary(Checkpoint(str(target)))


@pytest.fixture(scope="module")
def grammars(vocabulary):
    return Grammars(vocabulary)


@pytest.fixture
def forcing(vocabulary, grammars):
    """Gives a function that tells whether a forced call of the tool may have some arguments."""

    def force(chat_format, schema, strict):
        tool = {"name": "f", "parameters": json.dumps(schema), "strict": strict}
        request = GenerateRequest(messages=[{}], tools=[tool], tool_choice="required")
        grammar = write_grammar(request, Markup(calls=chat_format), grammars)

        def allows(**arguments):
            text = chat_format.write_calls([{"function": {"name": "f", "arguments": arguments}}])
            matcher, tokens = grammars.matcher(grammar), vocabulary.tokenizer.encode(text).ids
            return matcher.consume_tokens(tokens) and matcher.is_accepting()

        return allows

    return force


def output_grammar(grammars, **output):
    return write_grammar(GenerateRequest(structured_output=output), Markup(), grammars)


def random_answer(vocabulary, grammars, grammar, seed):
    matcher, tokens, rng = grammars.matcher(grammar), [], random.Random(seed)
    while not matcher.is_accepting():
        tokens.append(rng.choice([t for t, ok in enumerate(allowed_tokens(matcher)) if ok]))
        matcher.consume_token(tokens[-1])
    return vocabulary.tokenizer.decode(tokens)


@each_format
@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_a_strict_tool_is_held_to_an_ordinary_schema(forcing, chat_format, schema, good, bad):
    allows = forcing(chat_format, schema, strict=True)
    assert allows(x=good) and not allows() and (bad is None or not allows(x=bad))


@each_format
@pytest.mark.parametrize(("schema", "good", "bad", "cause"), LOOSENED)
def test_only_a_strict_tool_is_refused(forcing, chat_format, schema, good, bad, cause):
    allows = forcing(chat_format, schema, strict=False)
    assert allows(x=good) and not allows(x=bad)
    sentence = rf"^tools: the strict schema of f cannot be enforced: [\w ,;-]*{cause}[\w ,;-]*$"
    with pytest.raises(InvalidRequest, match=sentence):
        forcing(chat_format, schema, strict=True)


@each_format
@pytest.mark.parametrize(
    "schema",
    [
        wide(12_000),
        of_value({"$ref": "#"}),
        of_value({"type": "string", "minLength": 2, "maxLength": 1}),
        of_value({"enum": 3}) | {"required": [{}]},
        {"properties": 5, "required": 3},
    ],
)
def test_a_hopeless_schema_still_lets_a_tool_be_called(forcing, chat_format, schema):
    assert forcing(chat_format, schema, strict=False)(x=1)
    with pytest.raises(InvalidRequest, match=r"^tools: .{,160}$"):
        forcing(chat_format, schema, strict=True)


@each_format
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 2.0, "maxLength": 3.0}, "abc", ["a", "abcd"]),
        ({"type": "array", "minItems": 1.0, "maxItems": 2e0}, [1], [[], [1, 2, 3], "a"]),
        ({"type": "object", "minProperties": 0.0, "required": None}, {}, [[]]),
        ({"type": "integer", "minimum": 1.0, "multipleOf": 2.0, "enum": None}, 2, [0, 3, "a"]),
    ],
)
def test_an_integer_may_be_written_as_a_float_and_an_unset_keyword_as_null(
    forcing, chat_format, strict, schema, good, bad
):
    allows = forcing(chat_format, of_value(schema), strict)
    assert allows(x=good) and not any(allows(x=each) for each in bad)


@each_format
@pytest.mark.parametrize(
    "fault",
    [
        {"maxLength": 2.5},
        {"minLength": -1},
        {"maxItems": "3"},
        {"required": True},
        {"enum": 3},
        {"minimum": 1e300},
        {"minimum": -(2**64)},
        {"exclusiveMaximum": 2**63},
        {"multipleOf": "a"},
        {"$ref": "#/nowhere"},
        {"$ref": "#/annotation"},
        {"$ref": "other.json"},
        {"maxProperties": 1.0},
        {"format": "iri", "pattern": "("},
    ],
    ids=str,
)
def test_a_faulty_keyword_is_dropped_and_no_other(forcing, chat_format, fault):
    number = {"type": "integer", "maximum": 5} | fault
    inner = {"n": number, "a": {"type": "str"}, "b": "string", "c": {"enum": []}}
    schema = of_value({"type": "object", "properties": inner}) | {"annotation": {}}
    allows = forcing(chat_format, schema, strict=False)
    assert allows(x={"n": 5}) and not allows(x={"n": 6}) and not allows(x={"n": "a"})


@each_format
def test_arguments_keep_their_types_when_other_keywords_contradict(forcing, chat_format):
    fault = {"required": ["x", "absent"], "additionalProperties": False}
    allows = forcing(chat_format, of_value({"type": "integer"}) | fault, strict=False)
    assert allows(x=1) and not allows(x="a")


def test_arguments_keep_their_types_when_one_of_them_has_no_end(forcing):
    schema = {"properties": {"a": {"$ref": "#"}, "x": {"type": "integer"}}, "required": ["a"]}
    allows = forcing(HERMES, schema | {"type": "object"}, strict=False)
    assert allows(a=1, x=1) and not allows(a=1, x="a")


@each_format
def test_a_tool_without_properties_takes_no_arguments(forcing, chat_format):
    allows = forcing(chat_format, {"type": "object", "properties": {}}, strict=False)
    assert allows() and not allows(x=1)


@pytest.mark.parametrize("chat_format", [QWEN3_CODER, GEMMA4], ids=["tagged", "gemma4"])
def test_a_branch_cannot_lift_a_strict_bound_beside_its_union(forcing, chat_format):
    schema = of_value({"type": "string", "maxLength": 1, "anyOf": [{"maxLength": 5}]})
    with pytest.raises(InvalidRequest, match="cannot combine two of maxLength"):
        forcing(chat_format, schema, strict=True)


def test_a_call_has_only_the_listed_arguments_unless_the_schema_asks_for_others(forcing):
    listed = of_value({"type": "integer"})
    allows = forcing(HERMES, listed, strict=False)
    assert allows(x=1) and not allows(x=1, y=2)
    for wider in ({"additionalProperties": True}, {"required": ["x", "y"]}):
        assert forcing(HERMES, listed | wider, strict=False)(x=1, y=2)


@each_format
@pytest.mark.parametrize("strict", [False, True])
def test_a_recursive_model_whose_root_is_a_reference_is_held_like_any(forcing, chat_format, strict):
    allows = forcing(chat_format, Tree.model_json_schema(), strict)
    assert allows(children=[{"label": "ab"}])
    assert not allows(children=[{"label": "abc"}]) and not allows(other=1)


def test_a_template_finds_the_arguments_of_such_a_model():
    tool = {"name": "f", "parameters": json.dumps(Tree.model_json_schema())}
    request = GenerateRequest(messages=[{"role": "user"}], tools=[tool])
    chat = chat_with("{{ tools[0].function.parameters.properties | join(' ') }}")
    assert chat.render(request) == "label children"


def test_what_is_accepted_can_be_finished(vocabulary, grammars):
    spent = of_value({"type": "boolean"}) | {"additionalProperties": False}
    for schema in (wide(700), spent | {"patternProperties": {"^x$": {"const": True}}}):
        grammar = output_grammar(grammars, json_schema=json.dumps(schema))
        for seed in range(4):
            answer = random_answer(vocabulary, grammars, grammar, seed)
            jsonschema.validate(json.loads(answer), schema)
    choices = [f"city {number}." for number in range(2001)]
    grammar = output_grammar(grammars, choice=choices)
    assert random_answer(vocabulary, grammars, grammar, 0) in choices


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (wide(12_000), "it has over 8192 properties and other subschemas"),
        (wide(1025), "a value in it has over 1024 optional properties and alternatives"),
        ({"items": {"enum": [[n] for n in range(1025)]}}, "a value in it has over 1024 .*"),
        (of_value({"$ref": "#"}), "it is too complex"),
    ],
)
def test_what_would_fail_in_mid_answer_is_refused_first(grammars, schema, cause):
    with pytest.raises(InvalidRequest, match=f"^structured_output: cannot be enforced: {cause}$"):
        output_grammar(grammars, json_schema=json.dumps(schema))


def test_a_grammar_is_compiled_once_until_it_fails(grammars):
    first = grammars.compiling('start: "a"')
    for number in range(20):  # more than are kept for having been used recently
        grammars.compiling(f'start: "{number}"')
    assert grammars.compiling('start: "a"') is first
    grammars.forget('start: "a"')
    assert grammars.compiling('start: "a"') is not first
    with pytest.raises(GrammarError):
        allowed_tokens(grammars.matcher("start: ("))
