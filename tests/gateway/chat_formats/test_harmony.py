"""Harmony's answers are rows of messages, so it has its own parser, grammar and tests."""

import json
import random
import re

import jsonschema
import pytest

from draftmesh import join
from draftmesh.sampling.grammar import Grammars, allowed_tokens
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.chat_formats import HARMONY
from gateway.request.grammar import write_grammar
from support.answers import CALLED, LENGTH, STOP, accepts, answer, calls_of, parse
from support.chat_templates import HARMONY_TEMPLATE, chat_with, vocabulary_with

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", 1], "default": 1}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = {"f": CITY, "f.g": CITY}
TOOLS = [{"name": name, "parameters": json.dumps(CITY), "strict": True} for name in SCHEMAS]
ASK = {"role": "user", "content": "Go."}
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL, OSLO = "<|channel|>final<|message|>", '{"city": "Oslo"}'
CALL = f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{OSLO}"
F = [("f", {"city": "Oslo"})]
CHAT = chat_with(HARMONY_TEMPLATE)
each_tokenizer = pytest.mark.parametrize("kind", ["spelled", "added", "special"])


def prepared(**fields):
    request = GenerateRequest(**{"messages": [ASK], "tools": TOOLS} | fields)
    return request, CHAT.markup(request, CHAT.render(request), SCHEMAS if request.tools else {})


def continuing(**fields):
    begun = [ASK, {"role": "assistant", "content": "It is"}]
    return prepared(messages=begun, continue_final_message=True, **fields)


def assert_parses(markup, raw, expected):
    for pieces in [list(raw), *([raw[:cut], raw[cut:]] for cut in range(len(raw)))]:
        whole = join(parse(markup, pieces))
        assert (whole.reasoning, whole.text, calls_of(whole)) == expected


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", ("Hm.", " Yes.\n", [])),
        (f"{THOUGHT}{PREAMBLE}{CALL}<|call|>More", ("Hm.", "Wait.", F)),
        (f"{THOUGHT}{PREAMBLE}{THOUGHT}{FINAL}Yes.<|end|>", ("Hm.\n\nHm.", "Wait.\n\nYes.", [])),
        (f"<|channel|>analysis to=functions.f code<|message|>{OSLO}", ("", "", F)),
        (f" to=functions.f<|channel|>commentary<|constrain|>json<|message|>{OSLO}", ("", "", F)),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}Yes.", ("Hm.", "Yes.", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        (f"{FINAL}It ends with <|end|>, you see.", ("", "It ends with <|end|>, you see.", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        (CALL.replace("functions.f", "functions.h"), ("", OSLO, [])),
        (CALL.replace("functions.f", "browser.f"), ("", OSLO, [])),
        (f"{CALL[:-1]}{NEXT}{CALL}", ("", OSLO[:-1], F)),
        ("today, no header", ("", "today, no header", [])),
        (THOUGHT, ("Hm.", "", [])),
        (f"{PREAMBLE.replace('Wait.', '')}{FINAL}Yes.", ("", "Yes.", [])),
    ],
)
def test_an_answer_is_read_the_same_however_it_is_split(raw, expected):
    assert_parses(prepared()[1], raw, expected)


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "none"])
def test_no_part_of_a_header_becomes_text(target, tools):
    vocabulary = vocabulary_with(target, HARMONY.markers, "special")
    tokens = vocabulary.tokenizer.encode("<|channel|>final <|constrain|>JSON<|message|>{}").ids
    assert answer(vocabulary, prepared(tools=tools)[1], tokens)[0].text == "{}"


def test_a_continued_message_is_text_until_it_ends():
    assert_parses(continuing()[1], f" json to=x{NEXT}{CALL}", ("", " json to=x", F))


def test_each_call_gets_a_message_that_parses_back_and_its_own_result():
    calls = [{"id": name, "name": name, "arguments": OSLO} for name in SCHEMAS]
    turn = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in ("f.g", "f")]
    request, markup = prepared(messages=[ASK, turn, *results])
    prompt = CHAT.render(request)
    first, second = re.findall(r"<\|start\|>assistant(.*?)<\|call\|>", prompt, re.S)
    assert_parses(markup, first, ("Hm.\n\nWait.", "", F))
    assert_parses(markup, second, ("", "", [("f.g", {"city": "Oslo"})]))
    named = re.findall(r"<\|start\|>functions\.(.*?)<.*?<\|message\|>(.*?)<", prompt)
    assert named == [("f", "f"), ("f.g", "f.g")]


def test_no_system_or_developer_turn_is_dropped():
    roles = ["system", "developer", "user", "assistant", "developer", "user"]
    messages = [{"role": role, "content": f"Turn{n}"} for n, role in enumerate(roles)]
    prompt = CHAT.render(GenerateRequest(messages=messages))
    assert re.findall(r"Turn(\d)", prompt) == list("012345")


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "max"}, "high"),
        ({"reasoning_effort": "none"}, "low"),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "low"),
    ],
)
def test_the_effort_is_one_that_the_model_knows(fields, effort):
    assert f"Reasoning: {effort}<" in CHAT.render(GenerateRequest(messages=[ASK], **fields))


@each_tokenizer
def test_any_cut_gives_a_start_of_the_answer_and_counts_its_reasoning(target, kind):
    vocabulary, markup = vocabulary_with(target, HARMONY.markers, kind), prepared()[1]

    def encode(text):
        return vocabulary.tokenizer.encode(text).ids

    tokens = encode(THOUGHT + PREAMBLE + CALL)
    whole, usage = answer(vocabulary, markup, tokens)
    assert (whole.finish_reason, calls_of(whole)) == (CALLED, F)
    assert usage.reasoning_tokens == len(encode(THOUGHT.partition("<|start|>")[0]))
    for cut in range(1, len(tokens)):
        part, _ = answer(vocabulary, markup, tokens[:cut], LENGTH)
        assert part.finish_reason == LENGTH
        assert "Hm.<|end|".startswith(part.reasoning) and "Wait.<|end|".startswith(part.text)
    unclosed, _ = answer(vocabulary, markup, encode(CALL[:-1]))
    assert (unclosed.finish_reason, unclosed.text, calls_of(unclosed)) == (STOP, OSLO[:-1], [])


@each_tokenizer
def test_the_grammar_allows_what_the_request_does(target, kind):
    vocabulary = vocabulary_with(target, HARMONY.markers, kind)
    grammars, schema = Grammars(vocabulary), {"json_schema": json.dumps(CITY)}
    calls = [THOUGHT + CALL, f" to=functions.f.g<|channel|>commentary json<|message|>{OSLO}"]
    outputs = [FINAL + OSLO, f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{OSLO}"]
    free = [PREAMBLE + THOUGHT + CALL, f"{THOUGHT}{FINAL}Yes.", PREAMBLE + FINAL + OSLO]
    bad = [CALL.replace("Oslo", "Rome"), CALL.replace(".f", ".h"), CALL + CALL, THOUGHT, OSLO]
    for (request, markup), allowed in [
        (prepared(), calls + outputs + free),
        (prepared(tool_choice="required", parallel_tool_calls=True), calls),
        (prepared(structured_output=schema), calls + outputs),
        (prepared(structured_output=schema, tools=[]), outputs),
        (continuing(structured_output=schema, tools=[]), [OSLO]),
        (continuing(tool_choice="required"), [NEXT + CALL]),
    ]:
        grammar = write_grammar(request, markup, grammars)
        texts = [*calls, *outputs, *free, *bad, NEXT + CALL]
        encoded = {text: vocabulary.tokenizer.encode(text).ids for text in texts}
        assert [text for text in texts if accepts(grammars, grammar, encoded[text])] == allowed


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"tools": []}])
def test_whatever_the_grammar_allows_parses_to_what_fits_the_schema(target, fields):
    vocabulary = vocabulary_with(target, HARMONY.markers, "special")
    request, markup = prepared(structured_output={"json_schema": json.dumps(CITY)}, **fields)
    grammars, rng = Grammars(vocabulary), random.Random(0)
    grammar = write_grammar(request, markup, grammars)
    for _ in range(6):
        matcher, tokens = grammars.matcher(grammar), []
        while not matcher.is_accepting():
            tokens.append(rng.choice([t for t, ok in enumerate(allowed_tokens(matcher)) if ok]))
            matcher.consume_token(tokens[-1])
        whole, _ = answer(vocabulary, markup, tokens)
        jsonschema.validate(
            calls_of(whole)[0][1] if request.tools else json.loads(whole.text), CITY
        )
