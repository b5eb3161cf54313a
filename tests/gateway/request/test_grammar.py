import json
from dataclasses import replace

import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.grammar import Grammars
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.chat_formats import hermes, llama3
from gateway.chat_formats.markup import MARKERS, Markup, Thinking
from gateway.errors import InvalidRequest
from gateway.request.grammar import write_grammar
from support.chat_templates import vocabulary_with

SCHEMA = json.dumps(
    {
        "properties": {"n": {"$ref": "#/$defs/n"}},
        "required": ["n"],
        "additionalProperties": False,
        "$defs": {"n": {"type": "integer"}},
    }
)
TOOLS = {
    "messages": [{"role": "user"}],
    "tools": [{"name": "f", "parameters": SCHEMA}, {"name": "g"}],
}
STRICT = TOOLS | {"tools": [{"name": "f", "parameters": SCHEMA, "strict": True}, {"name": "g"}]}
YES = {"structured_output": {"choice": ["yes"]}}
HERMES, LLAMA = Markup(calls=hermes.HERMES), Markup(calls=llama3.LLAMA3)
F = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
G = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
LLAMA_F = '{"name": "f", "parameters": {"n": 1}}'
BAD_F, BAD_LLAMA_F = F.replace("1", '"1"'), LLAMA_F.replace("1", '"1"')
ODD = 'a"\\/\n\x7f😀 | b'
GBNF = 'root ::= "x" | "(" root ")"'
LARK = 'start: N ("+" N)*  // a sum\nN: /[0-9]+/'

# request, markup; then answers that are allowed, and answers that are not
CASES = [
    ({"structured_output": {"json_object": True}}, Markup(), ['{"a": [1, 2]}'], ["[]", "{ }"]),
    ({"structured_output": {"regex": r"^\d+/x\n?$"}}, Markup(), ["12/x", "1/x\n"], ["/x"]),
    (
        {"structured_output": {"choice": [ODD, "a", "ab", ""]}},
        Markup(),
        [ODD, "a", "ab", ""],
        ["b"],
    ),
    ({"structured_output": {"grammar": GBNF}}, Markup(), ["x", "((x))"], ["", "(x"]),
    ({"structured_output": {"grammar": LARK}}, Markup(Thinking.MAYBE), ["1+23"], ["1+"]),
    (YES, Markup(Thinking.MAYBE), ["yes", "<think>\nno <</think>\n\nyes"], ["no", "<think>yes"]),
    (YES, Markup(Thinking.BEGUN), ["no</think>\n\nyes"], ["yes", "</think>no</think>\n\nyes"]),
    (TOOLS | {"tool_choice": "required"}, HERMES, [F, f"{G}\n{F}"], ["", "Hi", BAD_F]),
    (TOOLS | {"required_tool": "f"}, replace(HERMES, parallel_calls=False), [F], [G, f"{F}\n{F}"]),
    (TOOLS | {"tool_choice": "required"}, LLAMA, [LLAMA_F, f"{LLAMA_F}; {LLAMA_F}"], [BAD_LLAMA_F]),
    (TOOLS | {"allowed_tools": ["f"]}, HERMES, ["Hi", F, BAD_F], [G]),
    (TOOLS | {"allowed_tools": ["g"], "tool_choice": "required"}, HERMES, [G], ["Hi", F]),
    (STRICT | YES, HERMES, ["yes", F], ["no", BAD_F]),
    (TOOLS | YES, HERMES, ["yes", F, BAD_F], ["no"]),  # under auto, only a strict tool is held
    (
        STRICT,
        HERMES,
        ["Hi <b>", F, f"Wait. {F}\n{G}", G.replace("{}", '{"a": 1}')],
        [f"Hi {BAD_F}"],
    ),
    (STRICT, LLAMA, ["Hi {", LLAMA_F], [BAD_LLAMA_F, " " + BAD_LLAMA_F]),
    (STRICT, replace(HERMES, thinking=Thinking.MAYBE), ["Hi", f"<think>a</think>\n\n{F}"], [BAD_F]),
]


@pytest.fixture(scope="module", params=["spelled", "added", "special"])
def vocabulary(request, target):
    """Markers are ordinary text to some tokenizers, and single tokens to others."""
    return vocabulary_with(target, MARKERS, request.param)


@pytest.mark.parametrize(("fields", "markup", "good", "bad"), CASES)
def test_the_grammar_allows_just_what_was_asked_for(vocabulary, fields, markup, good, bad):
    grammars = Grammars(vocabulary)
    grammar = write_grammar(GenerateRequest(**fields), markup, grammars)

    def allows(text):
        matcher = grammars.matcher(grammar)
        return (
            matcher.consume_tokens(vocabulary.tokenizer.encode(text).ids) and matcher.is_accepting()
        )

    assert list(filter(allows, good + bad)) == good


@pytest.mark.parametrize(
    "output",
    [
        {},
        {"regex": "a", "json_object": True},
        {"regex": "(a"},
        {"regex": "(?=a)b"},
        {"regex": "a\\"},
        {"grammar": "root ::= other"},
        {"grammar": "start: ("},
        {"json_schema": "[1"},
        {"json_schema": '{"type": "thing"}'},
        {"json_schema": '{"$ref": "#/nowhere"}'},
        {"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'},
        {"json_schema": '{"uniqueItems": true, "x-guidance": {"lenient": true}}'},
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused(target, output):
    grammars = Grammars(Vocabulary(Checkpoint(str(target))))
    with pytest.raises(InvalidRequest, match=r"^(structured_output|json_schema): "):
        write_grammar(GenerateRequest(structured_output=output), Markup(), grammars)
