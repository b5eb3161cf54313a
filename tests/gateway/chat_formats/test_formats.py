"""What holds for every format. Its template, parser and grammar must agree."""

import json
import random
import re
from typing import get_args

import jsonschema
import pytest

from draftmesh import join
from draftmesh.config.front import ToolCallParser
from draftmesh.sampling.grammar import Grammars, allowed_tokens
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway import chat_formats
from gateway.chat_formats.markup import Markup, Thinking
from gateway.errors import InvalidRequest
from gateway.request.grammar import write_grammar
from support.answers import CALLED, LENGTH, STOP, accepts, answer, calls_of, parse
from support.chat_templates import TEMPLATES, chat_with, vocabulary_with

EDIT = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
        "line": {"type": "integer"},
        "force": {"type": "boolean"},
        "mode": {"enum": ["1", "all", 2]},
        "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
    },
    "required": ["code"],
    "additionalProperties": False,
    "$defs": {"span": {"properties": {"to": {"type": "integer"}}, "type": "object"}},
}
SCHEMAS = {"files.edit": EDIT, "now": {"type": "object", "additionalProperties": False}}
TOOLS = [{"name": name, "parameters": json.dumps(schema)} for name, schema in SCHEMAS.items()]
TEXT = '\n  if a < b: print("}]é\\n") </tool \n\n'
HARD = {"text": TEXT, "code": "007", "line": -1, "force": True, "mode": "1", "note": None}
CALLS = [("files.edit", HARD | {"spans": [{"to": 2}]}), ("now", {})]
ASK = {"role": "user", "content": "Go."}

each_format = pytest.mark.parametrize("name", TEMPLATES)
each_tokenizer = pytest.mark.parametrize("kind", ["spelled", "added", "special"])


def written(name, calls):
    """As the format itself writes them."""
    return getattr(chat_formats, name).write_calls(
        [
            {"id": f"functions.{tool}:0", "function": {"name": tool, "arguments": arguments}}
            for tool, arguments in calls
        ]
    )


def conversation(calls):
    made = [
        {"id": f"call_{index}", "name": tool, "arguments": json.dumps(arguments)}
        for index, (tool, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in made]
    messages = [ASK, {"role": "assistant", "tool_calls": made}, *results]
    return GenerateRequest(messages=messages, tools=TOOLS)


def markup_for(name, **fields):
    request = GenerateRequest(**{"messages": [ASK], "tools": TOOLS} | fields)
    chat = chat_with(TEMPLATES[name])
    return request, chat.markup(request, chat.render(request), SCHEMAS)


def test_the_flag_and_these_tests_cover_the_table():
    assert {name for name, _, _ in chat_formats.FORMATS} == set(get_args(ToolCallParser))
    tested = {getattr(chat_formats, name) for name in [*TEMPLATES, "HARMONY"]}  # in its own file
    assert {chat_format for _, _, chat_format in chat_formats.FORMATS} == tested


@each_format
def test_what_the_template_writes_parses_back_however_it_is_split(name):
    _, markup = markup_for(name)
    assert markup.calls is getattr(chat_formats, name)
    prompt = chat_with(TEMPLATES[name]).render(conversation(CALLS))
    raw = "".join(re.findall(r"assistant:(.*?)<\|end\|>", prompt, re.S))
    for pieces in [list(raw), *([raw[:cut], raw[cut:]] for cut in range(len(raw)))]:
        whole = join(parse(markup, pieces))
        assert (whole.text, calls_of(whole)) == ("", CALLS)
    streamed = [c.arguments for response in parse(markup, list(raw)) for c in response.tool_calls]
    assert len(streamed) > len(TEXT) / 2


@pytest.mark.parametrize(
    ("head", "call"),
    [
        ("{{ tools }}", "<tool_call><invoke name='{{ c.name }}'>{{ c.arguments }}</tool_call>"),
        ("{{ tools }}{# <tool_call> #}", "<tool_calls>[{{ c | tojson }}]</tool_calls>"),
        ("{{ tools }}", "<tool_call>{{ c.name }}<function={{ c.arguments }}></tool_call>"),
        ("{{ functions }}", "functools[{{ c | tojson }}]"),
    ],
)
def test_a_template_that_only_resembles_a_format_is_not_taken_for_it(head, call):
    source = head + "{% for m in messages %}{{ m.content }}{% for each in m.tool_calls %}"
    source += "{% set c = each.function %}" + call + "{% endfor %}{% endfor %}"
    request = GenerateRequest(messages=[ASK], tools=TOOLS)
    with pytest.raises(InvalidRequest, match="format that is not supported"):
        chat_with(source).markup(request, "", SCHEMAS)
    insisting = chat_with(source, tool_call_parser="hermes")
    assert insisting.markup(request, "", SCHEMAS).calls is chat_formats.HERMES


@pytest.mark.parametrize("name", ["MISTRAL", "MISTRAL_LIST", "KIMI"])
def test_a_result_keeps_the_id_of_its_call_when_ids_are_rewritten(name):
    prompt = chat_with(TEMPLATES[name]).render(conversation(CALLS))
    ids = re.findall(r"tool:(.*?)Done", prompt)
    assert [prompt.count(each) for each in ids] == [2, 2]
    assert name != "KIMI" or ids == ["functions.files.edit:0", "functions.now:1"]


@each_format
def test_an_earlier_call_whose_arguments_are_not_json_is_rendered(name):
    request = conversation(CALLS[:1])
    request.messages[1].tool_calls[0].arguments = '{"text": "cut sho'
    assert "cut sho" in chat_with(TEMPLATES[name]).render(request)


@each_format
def test_a_damaged_call_is_never_finished_and_swallows_no_other(name):
    _, markup = markup_for(name)
    first, last = ("files.edit", {"text": "a", "spans": [{"to": 2}]}), ("files.edit", {"code": "9"})
    raw = written(name, [first, last])
    last_name = raw.rindex("files.edit")
    damaged = [raw[:at] + raw[at + 1 :] for at in range(last_name)]
    for text in damaged + [raw[:cut] for cut in range(last_name)]:
        responses = parse(markup, re.findall(".{1,7}", text, re.S))
        whole = join(responses)
        at_once = join(parse(markup, [text]))
        assert (whole.text, calls_of(whole)) == (at_once.text, calls_of(at_once))
        assert text not in damaged or last in calls_of(whole) or "9" in whole.text
        streamed = {}
        for piece in (piece for response in responses for piece in response.tool_calls):
            streamed[piece.index] = streamed.get(piece.index, "") + piece.arguments
            if piece.withdrawn:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(streamed[piece.index])


@each_format
def test_the_finish_reason_says_whether_all_calls_are_whole(target, name):
    _, markup = markup_for(name)
    vocabulary = vocabulary_with(target, markup.markers, "special")
    raw = written(name, CALLS[::-1])
    cut = raw[: raw.index("print")]

    def ending(text, reason):
        whole, _ = answer(vocabulary, markup, vocabulary.tokenizer.encode(text).ids, reason)
        return whole.finish_reason, len(whole.tool_calls), bool(whole.text)

    assert ending(raw, STOP) == (CALLED, 2, False)
    assert ending(cut, STOP) == (STOP, 1, True)
    assert ending(cut, LENGTH) == (LENGTH, 2, False)


@each_format
@each_tokenizer
def test_the_grammar_allows_good_calls_and_no_others(target, name, kind):
    strict = [tool | {"strict": True} for tool in TOOLS]
    good = [written(name, CALLS), written(name, [("files.edit", {"code": "1", "note": "é"})])]
    wrong = [{}, {"code": "x"}, {"code": "1234"}, {"code": "1", "line": "a"}, {"code": "1", "x": 1}]
    bad = [written(name, [("files.edit", arguments)]) for arguments in wrong]
    vocabulary = vocabulary_with(target, markup_for(name)[1].markers, kind)
    grammars = Grammars(vocabulary)
    for choice, texts in (("required", []), ("auto", ["Hi <b> [1]", "[1]"])):
        request, markup = markup_for(name, tools=strict, tool_choice=choice)
        grammar = write_grammar(request, markup, grammars)

        def allows(text, grammar=grammar):
            return accepts(grammars, grammar, vocabulary.tokenizer.encode(text).ids)

        assert list(filter(allows, [*good, "Hi <b> [1]", "[1]", *bad])) == good + texts


@each_format
@each_tokenizer
def test_whatever_the_grammar_allows_parses_to_calls_that_fit_the_schema(target, name, kind):
    brief = EDIT | {"properties": EDIT["properties"] | {"text": {"type": "string", "maxLength": 5}}}
    brief["$defs"] = {"span": {"type": "boolean"}}
    tools = [{"name": "files.edit", "parameters": json.dumps(brief)}]
    request = GenerateRequest(messages=[ASK], tools=tools, required_tool="files.edit")
    markup = Markup(calls=getattr(chat_formats, name), tools=SCHEMAS, parallel_calls=False)
    vocabulary = vocabulary_with(target, markup.markers, kind)
    grammars, rng = Grammars(vocabulary), random.Random(0)
    grammar = write_grammar(request, markup, grammars)
    for _ in range(3):
        matcher, tokens = grammars.matcher(grammar), []
        while not matcher.is_accepting():
            tokens.append(rng.choice([t for t, ok in enumerate(allowed_tokens(matcher)) if ok]))
            matcher.consume_token(tokens[-1])
        whole, _ = answer(vocabulary, markup, tokens)
        [(_, arguments)] = calls_of(whole)
        jsonschema.validate(arguments, brief)


@pytest.mark.parametrize("opening", ["<|tool_call|>", "<tool_call>", " "])
def test_granite_opens_its_calls_in_any_of_three_ways(target, opening):
    request, markup = markup_for("GRANITE", tools=[tool | {"strict": True} for tool in TOOLS])
    raw = opening + '[{"name": "now", "arguments": {}}]'
    assert calls_of(join(parse(markup, list(raw)))) == [("now", {})]
    vocabulary = vocabulary_with(target, ["<|tool_call|>"], "special")
    grammars = Grammars(vocabulary)
    matcher = grammars.matcher(write_grammar(request, markup, grammars))
    assert not matcher.consume_tokens(vocabulary.tokenizer.encode(raw.replace("{}", '{"a')).ids)


@each_tokenizer
@pytest.mark.parametrize(
    ("name", "thought", "rest"),
    [
        ("SMOLLM3", "<think>\nHm.\n</think>", "\nYes."),
        ("GRANITE", "<think>Hm.</think>", "<response>Yes.</response>"),
        ("GEMMA4", "<|channel>thought\nHm.\n<channel|>", "Yes."),
        ("MISTRAL", "[THINK]Hm.[/THINK]", "Yes."),
    ],
)
def test_reasoning_is_split_off_and_its_tokens_are_counted(target, kind, name, thought, rest):
    _, markup = markup_for(name)
    vocabulary = vocabulary_with(target, markup.markers, kind)
    thinking, answering = (vocabulary.tokenizer.encode(text).ids for text in (thought, rest))
    whole, usage = answer(vocabulary, markup, thinking + answering)
    assert (whole.reasoning, whole.text, usage.reasoning_tokens) == ("Hm.", "Yes.", len(thinking))
    assert (
        answer(vocabulary, markup, thinking[:-1], LENGTH)[1].reasoning_tokens == len(thinking) - 1
    )
    assert answer(vocabulary, markup, answering)[1].reasoning_tokens == 0


@each_tokenizer
@pytest.mark.parametrize("name", ["SMOLLM3", "GEMMA4"])
def test_a_call_that_is_only_drafted_in_reasoning_counts_as_reasoning(target, kind, name):
    _, markup = markup_for(name)
    vocabulary = vocabulary_with(target, markup.markers, kind)
    thought = f"Perhaps {written(name, CALLS[1:])}, but there is no need."
    thinking, answering = (
        vocabulary.tokenizer.encode(text).ids
        for text in (markup.tags.begin + thought + markup.tags.end, "Yes.")
    )
    whole, usage = answer(vocabulary, markup, thinking + answering)
    assert (whole.reasoning, whole.text, usage.reasoning_tokens) == (thought, "Yes.", len(thinking))


@each_tokenizer
def test_a_qwen_call_without_its_first_tag_is_held_to_its_schema(target, kind):
    request, markup = markup_for("QWEN3_CODER", tools=[tool | {"strict": True} for tool in TOOLS])
    vocabulary = vocabulary_with(target, ["<tool_call>", "</tool_call>"], kind)
    grammars = Grammars(vocabulary)
    grammar = write_grammar(request, markup, grammars)
    for code, is_good in (("1", True), ("x", False)):
        text = written("QWEN3_CODER", [("files.edit", {"code": code})]).replace(
            "<tool_call>", "So."
        )
        assert accepts(grammars, grammar, vocabulary.tokenizer.encode(text).ids) == is_good


@pytest.mark.parametrize("kind", ["added", "special"])
@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("name", ["HERMES", "GEMMA4", "HARMONY"])
def test_reasoning_ends_at_its_budget(target, kind, budget, name):
    tags = getattr(chat_formats, name).reasoning
    markup = Markup(Thinking.MAYBE, tags=tags, thinking_budget=budget)
    vocabulary = vocabulary_with(target, markup.markers, kind)
    grammars, encode = Grammars(vocabulary), vocabulary.tokenizer.encode
    grammar, [end] = write_grammar(GenerateRequest(), markup, grammars), encode(tags.end).ids
    for thought in ("x" * 5, "é" * 5):  # the second is cut within a character
        matcher = grammars.matcher(grammar)
        assert matcher.consume_tokens(encode(tags.begin).ids + encode(thought).ids[:budget])
        assert [token for token, ok in enumerate(allowed_tokens(matcher)) if ok] == [end]
    final = "<|channel|>final<|message|>" * tags.channels
    assert accepts(grammars, grammar, encode(f"{tags.begin}{tags.end}{tags.gap}{final}Yes.").ids)
    assert accepts(grammars, grammar, encode(f"{final}Yes.").ids)


def test_deepseek_v32_says_which_values_are_strings_in_tags_that_share_a_token(target):
    tools = [{"name": "now", "parameters": '{"properties": {"a": {"type": ["string", "null"]}}}'}]
    request = GenerateRequest(messages=[ASK], tools=tools, tool_choice="required")
    schemas = {"now": json.loads(tools[0]["parameters"])}
    markup = Markup(calls=chat_formats.DEEPSEEK_V32, tools=schemas)
    vocabulary = vocabulary_with(target, ["\uff5cDSML\uff5c"], "added")
    grammars, calls = Grammars(vocabulary), [("now", {"a": "null"}), ("now", {"a": None})]
    tokens = vocabulary.tokenizer.encode(written("DEEPSEEK_V32", calls)).ids
    assert accepts(grammars, write_grammar(request, markup, grammars), tokens)
    assert calls_of(answer(vocabulary, markup, tokens)[0]) == calls
