"""Each family's turns through each chat API: from a body to the reply, and back into the prompt.

The verifier's part is played by a script, which the request's grammar must allow.
"""

# ruff: noqa: RUF012 - the classes are tables of constants
import json
from functools import partial
from types import SimpleNamespace

import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.sampling.grammar import Grammars
from draftmesh.v1.verifier_pb2 import Update
from gateway.answer import Answer, UsageCounter
from gateway.chat_formats import GEMMA4, HARMONY, HERMES, QWEN3_CODER
from gateway.errors import InvalidRequest
from gateway.frontends.anthropic import requests as anthropic
from gateway.frontends.anthropic.schema import MessagesBody
from gateway.frontends.anthropic.writer import MessageWriter
from gateway.frontends.bodies import Parser
from gateway.frontends.open_responses import requests as open_responses
from gateway.frontends.open_responses.schema import ResponsesBody
from gateway.frontends.open_responses.writer import ResponseWriter
from gateway.frontends.openai import requests as openai
from gateway.frontends.openai.responses import ChatWriter
from gateway.frontends.openai.schema import ChatBody
from gateway.request.job import Jobs
from gateway.request.models import Models
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from support.answers import STOP, accepts
from support.chat_templates import (
    GEMMA3,
    HARMONY_TEMPLATE,
    QWEN35,
    TEMPLATES,
    chat_with,
    vocabulary_with,
)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = {"city": "Oslo"}
ASK = {"role": "user", "content": "Go."}
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ASIDE = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# A template and its format. What the model writes as reasoning, as text before a call, and before
# its final text.
FAMILIES = {
    "qwen3.5": (QWEN35, QWEN3_CODER, "\nHm.\n</think>\n\n", "So.\n\n", ""),
    "gemma3": (GEMMA3, HERMES, "", "So.\n", ""),
    "gemma4": (TEMPLATES["GEMMA4"], GEMMA4, "<|channel>thought\nHm.\n<channel|>", "So.", ""),
    "gpt-oss": (HARMONY_TEMPLATE, HARMONY, THOUGHT, ASIDE, FINAL),
}


def joined(events, *path):
    """The values that the events have at this path, as one text."""
    for key in path:
        events = [each[key] for each in events if each and (key == 0 or key in each)]
    return "".join(filter(None, events))


class ChatCompletions:
    shape, translate, field = ChatBody, staticmethod(openai.chat_request), "messages"
    tool = {"type": "function", "function": {"name": "f", "parameters": CITY, "strict": True}}
    fixed = {}
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
    media = ("image_url", "input_audio", "file")

    def writer(self, wanted, job, generator):
        return ChatWriter(wanted, [job], generator, "id")

    def of_events(self, events):
        delta = partial(joined, events, "choices", 0, "delta")
        return delta("reasoning"), delta("content"), delta("tool_calls", 0, "function", "arguments")

    def of_reply(self, reply):
        return self.of_events([{"choices": [{"delta": reply["choices"][0]["message"]}]}])

    def replayed(self, reply, result):
        turn = reply["choices"][0]["message"]
        return [
            turn,
            {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": result},
        ]


class Responses:
    shape, translate, field = ResponsesBody, partial(open_responses.generate_request, {}), "input"
    tool = {"type": "function", "name": "f", "parameters": CITY, "strict": True}
    fixed = {}
    formatted = {"text": {"format": {"type": "json_schema", "schema": CITY}}}
    media = ("input_image", "input_audio", "input_file")

    def writer(self, wanted, job, generator):
        return ResponseWriter(wanted, job.opening.sampling, generator, "m")

    def of_events(self, events):
        return tuple(
            joined([each for each in events if each["type"] == f"response.{kind}.delta"], "delta")
            for kind in ("reasoning_text", "output_text", "function_call_arguments")
        )

    def of_reply(self, reply):
        thoughts, texts = (
            joined([each for each in reply["output"] if each["type"] == kind], "content", 0, "text")
            for kind in ("reasoning", "message")
        )
        return thoughts, texts, joined(reply["output"], "arguments")

    def replayed(self, reply, result):
        call_id = reply["output"][-1]["call_id"]
        return [
            *reply["output"],
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]


class Messages:
    shape, translate, field = MessagesBody, staticmethod(anthropic.generate_request), "messages"
    tool = {"name": "f", "input_schema": CITY, "strict": True}
    fixed = {"thinking": {"type": "adaptive"}}
    formatted = {"output_config": {"format": {"type": "json_schema", "schema": CITY}}}
    media = ("image", "document")

    def writer(self, wanted, job, generator):
        return MessageWriter(wanted, "m")

    def of_events(self, events):
        return tuple(joined(events, "delta", key) for key in ("thinking", "text", "partial_json"))

    def of_reply(self, reply):
        blocks = reply["content"]
        inputs = "".join(json.dumps(block["input"]) for block in blocks if "input" in block)
        return joined(blocks, "thinking"), joined(blocks, "text"), inputs

    def replayed(self, reply, result):
        block = {
            "type": "tool_result",
            "tool_use_id": reply["content"][-1]["id"],
            "content": result,
        }
        return [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [block]},
        ]


@pytest.fixture(
    params=[ChatCompletions(), Responses(), Messages()], ids=lambda api: type(api).__name__
)
def api(request):
    return request.param


def translate(api, turns, **fields):
    data = json.dumps({api.field: turns} | api.fixed | fields).encode()
    return api.translate(Parser(Models(("m",), ()), strict=False).parse(api.shape, data)[0])


class Model:
    def __init__(self, folder, family):
        source, chat_format, self.thought, self.aside, self.final = FAMILIES[family]
        self.reasoning = "Hm." if self.thought else ""
        self.call = chat_format.write_calls([{"function": {"name": "f", "arguments": OSLO}}])
        chat = chat_with(source)
        vocabulary = vocabulary_with(folder, chat.markers | chat_format.markers, "special")
        rules = SamplingRules(Checkpoint(str(folder)).files, vocabulary, 20)
        self._jobs = Jobs(vocabulary, Prompts(vocabulary, chat, 4096), rules)
        self._vocabulary, self._grammars = vocabulary, Grammars(vocabulary)
        self._spell = TokenBytes(vocabulary.tokenizer)

    def reply(self, api, turns, script, **fields):
        """The prompt, and the reply or its events."""
        requests, wanted = translate(api, turns, **fields)
        [job] = self._jobs.prepare(requests, 4096)
        tokens = self._vocabulary.tokenizer.encode(script).ids
        assert not job.opening.grammar or accepts(self._grammars, job.opening.grammar, tokens)
        answer = Answer(job, 0, self._spell, counter := UsageCounter())
        ending = Update(token_ids=[min(self._vocabulary.end_tokens)], finish_reason=STOP)
        responses = []
        for update in [*(Update(token_ids=[token]) for token in tokens), ending]:
            update.logprobs.add()
            if not answer.finished:
                answer.step(update, {})
                responses += answer.take() if fields.get("stream") else []
        responses += answer.take()
        responses[-1].usage.CopyFrom(counter.usage())
        generator = SimpleNamespace(token_bytes=self._spell, name_for=lambda jobs: "m")
        writer = api.writer(wanted, job, generator)
        prompt = self._jobs.detokenize(job.opening.prompt_token_ids)
        if not writer.streams:
            return prompt, json.loads(b"".join(writer.whole(responses)))
        lines = (writer.first_events() + b"".join(map(writer.events, responses))).splitlines()
        return prompt, [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    def parts(self, api, turns, script, **fields):
        """The reasoning, the text and the call's arguments, which a stream must give too."""
        parts = api.of_reply(self.reply(api, turns, script, **fields)[1])
        assert api.of_events(self.reply(api, turns, script, stream=True, **fields)[1]) == parts
        return parts


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, target):
    return Model(target, request.param)


def test_a_call_comes_out_and_goes_back_in_with_its_result(model, api):
    script, tools = model.thought + model.aside + model.call, [api.tool]
    assert model.parts(api, [ASK], script, tools=tools) == (
        model.reasoning,
        "So.",
        json.dumps(OSLO),
    )
    turns = [ASK, *api.replayed(model.reply(api, [ASK], script, tools=tools)[1], "Snow.")]
    script = f"{model.thought}{model.final}Cold."
    assert model.parts(api, turns, script, tools=tools) == (model.reasoning, "Cold.", "")
    prompt, _ = model.reply(api, turns, script, tools=tools)
    arguments = model.call.rpartition("<|message|>")[2]
    assert (
        prompt.index("Go.") < prompt.index("So.") < prompt.index(arguments) < prompt.index("Snow.")
    )


def test_a_structured_output_is_the_text_after_the_reasoning(model, api):
    start, text = model.thought + model.final, json.dumps(OSLO)
    assert model.parts(api, [ASK], start + text, **api.formatted) == (model.reasoning, text, "")
    with pytest.raises(AssertionError):  # of the grammar
        model.reply(api, [ASK], start + "{}", **api.formatted)


def test_the_logprobs_of_a_responses_text_are_not_those_of_the_markup_before_it(model):
    _, reply = model.reply(Responses(), [ASK], f"{model.thought}{model.final}Cold.", top_logprobs=1)
    assert joined(reply["output"][-1]["content"][0]["logprobs"], "token") == "Cold."


def test_reasoning_that_follows_text_stays_after_it(target):
    script = f"{ASIDE}{THOUGHT}{FINAL}Cold."
    _, reply = Model(target, "gpt-oss").reply(Messages(), [ASK], script)
    assert [block["type"] for block in reply["content"]] == ["text", "thinking", "text"]


def test_stop_strings_match_in_harmonys_messages_and_not_in_their_headers(target, api):
    model, words = Model(target, "gpt-oss"), ["analysis", "assistant", "final", "json", "end", ".!"]
    fields = {"tools": [api.tool], "stop": words}
    script = THOUGHT + ASIDE + model.call
    assert model.parts(api, [ASK], script, **fields) == ("Hm.", "So.", json.dumps(OSLO))
    script = f"{THOUGHT}{FINAL}Cold. The final word."
    assert model.parts(api, [ASK], script, **fields) == ("Hm.", "Cold. The ", "")
    assert model.parts(api, [ASK], "No final word.", stop=words) == ("", "No ", "")


@pytest.mark.parametrize("api", [Responses(), Messages()], ids=["Responses", "Messages"])
def test_a_malformed_call_that_turns_into_reasoning_is_not_handed_over(target, api):
    script = '<|channel|>analysis to=functions.f<|message|>{"city": Oslo}'
    tools = [api.tool | {"strict": False}]
    parts = Model(target, "gpt-oss").parts(api, [ASK], script, tools=tools)
    assert parts == ('{"city": Oslo}', "", "")


def test_what_the_model_cannot_read_is_a_note_unless_it_is_the_first_question(api):
    called = {
        "choices": [
            {
                "message": {
                    "role": "assistant",
                    "tool_calls": [{"id": "a", "function": {"name": "f"}}],
                }
            }
        ],
        "output": [{"type": "function_call", "call_id": "a", "name": "f"}],
        "content": [{"type": "tool_use", "id": "a", "name": "f"}],
    }
    for kind in api.media:
        parts = [{"type": "text", "text": "Look."}, {"type": kind}]
        with pytest.raises(InvalidRequest, match=f"can read text, but not {kind}"):
            translate(api, [ASK | {"content": parts}])
        noted = f"Look.\n[{kind} left out: this model cannot read it]"
        for turns, index in [
            ([ASK, *api.replayed(called, parts)], -1),
            ([ASK, *api.replayed(called, "Done."), ASK | {"content": parts}], -1),
            ([ASK | {"content": parts}, ASK], 0),
        ]:
            [request], _ = translate(api, turns)
            assert request.messages[index].content == noted
