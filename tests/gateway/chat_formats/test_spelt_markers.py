"""Where a marker has a token, a model that spells it in other tokens has only written text."""

import json

import pytest

from draftmesh import join
from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.sampling.grammar import Grammars
from draftmesh.v1.common_pb2 import Open, Sampling
from draftmesh.v1.gateway_pb2 import GenerateRequest
from draftmesh.v1.verifier_pb2 import Update
from gateway import chat_formats
from gateway.answer import Answer, UsageCounter
from gateway.chat_formats.markup import Markup, Thinking
from gateway.request.grammar import write_grammar
from gateway.request.job import Job
from support.answers import STOP, accepts, answer, calls_of
from support.chat_templates import TEMPLATES, vocabulary_with

SCHEMA = {"properties": {"a": {"type": "string"}}, "required": ["a"]}
TOOLS = [{"name": "f", "parameters": json.dumps(SCHEMA), "strict": True}]
MARKED = sorted({*TEMPLATES, "HARMONY"} - {"LLAMA3"})
each_kind = pytest.mark.parametrize("kind", ["added", "special"])


class Model:
    def __init__(self, folder, name, kind):
        self.format = getattr(chat_formats, name)
        self.markup = Markup(Thinking.MAYBE, self.format, {"f": SCHEMA}, tags=self.format.reasoning)
        self.vocabulary = vocabulary_with(folder, self.markup.markers, kind)

    def call(self, value="b"):
        function = {"name": "f", "arguments": {"a": value}}
        return self.format.write_calls([{"id": "functions.f:0", "function": function}])

    def tokens(self, text):
        return self.vocabulary.tokenizer.encode(text).ids

    def spelt(self, text):
        return [token for char in text for token in self.tokens(char)]

    def answer(self, tokens):
        """The same at once, and streamed past a stop string that holds markers back."""
        whole, _ = answer(self.vocabulary, self.markup, tokens)
        stops = [marker + "never" for marker in self.markup.markers]
        request = GenerateRequest(skip_special_tokens=True)
        job = Job(request, Open(sampling=Sampling(stop=stops)), self.markup, b"")
        made, pieces = Answer(job, 0, TokenBytes(self.vocabulary.tokenizer), UsageCounter()), []
        ending = Update(token_ids=self.vocabulary.end_tokens, finish_reason=STOP)
        for update in [*(Update(token_ids=[token]) for token in tokens), ending]:
            if not made.finished:
                made.step(update, {})
                pieces += made.take()
        results = [(each.reasoning, each.text, calls_of(each)) for each in (whole, join(pieces))]
        assert results[0] == results[1]
        return results[0]


@each_kind
@pytest.mark.parametrize("name", MARKED)
def test_a_spelt_call_is_text_and_no_grammar_forces_one(target, name, kind):
    model = Model(target, name, kind)
    real, spelt = model.tokens(model.call()), model.spelt(model.call())
    assert model.answer(real) == ("", "", [("f", {"a": "b"})])
    assert model.answer(spelt) == ("", model.call(), [])
    grammars = Grammars(model.vocabulary)
    for choice in ("required", "auto"):
        request = GenerateRequest(messages=[{}], tools=TOOLS, tool_choice=choice)
        grammar = write_grammar(request, model.markup, grammars)
        assert accepts(grammars, grammar, real) and not accepts(grammars, grammar, spelt)


@each_kind
@pytest.mark.parametrize("name", ["HERMES", "MISTRAL", "GEMMA4", "HARMONY"])
def test_a_spelt_tag_neither_opens_nor_closes_reasoning(target, name, kind):
    model = Model(target, name, kind)
    tags = model.markup.tags
    thought = f"{tags.begin}Hm.{tags.end}Yes."
    assert model.answer(model.spelt(thought)) == ("", thought, [])
    inside = f"é{tags.end}{model.call()}"
    tokens = model.tokens(tags.begin) + model.spelt(inside) + model.tokens(tags.end)
    assert model.answer(tokens) == (inside, "", [])


@pytest.mark.parametrize("name", ["GLM47", "GEMMA4"])
def test_an_argument_can_spell_the_marker_that_would_end_it(target, name):
    model = Model(target, name, "special")
    value = " ".join(sorted(model.format.markers))
    before, after = model.call("VALUE").split("VALUE")
    tokens = model.tokens(before) + model.spelt(value) + model.tokens(after)
    assert model.answer(tokens) == ("", "", [("f", {"a": value})])


def test_a_real_call_is_found_after_a_spelt_one_and_half_a_character(target):
    model = Model(target, "HERMES", "added")
    tokens = model.spelt(model.call()) + model.tokens("é")[:1] + model.tokens(model.call("c"))
    assert model.answer(tokens) == ("", model.call() + "\ufffd", [("f", {"a": "c"})])
