"""What real clients send, from a body to the prompt and the grammar."""

import base64
import json
import random
from functools import partial

import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.sampling.grammar import Grammars
from draftmesh.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from gateway.errors import ContextLengthExceeded, InvalidRequest, Unavailable
from gateway.frontends.anthropic import requests as anthropic
from gateway.frontends.anthropic.schema import MessagesBody
from gateway.frontends.bodies import Parser
from gateway.frontends.open_responses import requests as open_responses
from gateway.frontends.open_responses.schema import ResponsesBody
from gateway.frontends.openai import requests as openai
from gateway.frontends.openai.schema import ChatBody
from gateway.generator import Texts
from gateway.request.job import Jobs
from gateway.request.models import Models
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from support.answers import accepts
from support.chat_templates import TEMPLATES, chat_with, vocabulary_with

ASK = {"role": "user", "content": "Go."}
LAMP = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FUNCTION = {"type": "function", "name": "lamp", "parameters": LAMP}


def translated(shape, translate, field, turns=(ASK,), **fields):
    data = json.dumps({field: turns} | fields).encode()
    [request], _ = translate(Parser(Models(("m",), ()), strict=False).parse(shape, data)[0])
    return request


chat = partial(translated, ChatBody, openai.chat_request, "messages")
responses = partial(
    translated, ResponsesBody, partial(open_responses.generate_request, {}), "input"
)
messages = partial(translated, MessagesBody, anthropic.generate_request, "messages")
each_api = pytest.mark.parametrize(
    "api", [chat, responses, messages], ids=["chat", "responses", "messages"]
)


def turns_of(request):
    return [(message.role, message.content) for message in request.messages]


@pytest.fixture(scope="module")
def vocabulary(target):
    return vocabulary_with(target, [], "spelled")


@pytest.fixture(scope="module")
def jobs(target, vocabulary):
    prompts = Prompts(vocabulary, chat_with(TEMPLATES["HERMES"]), 4096)
    return Jobs(vocabulary, prompts, SamplingRules(Checkpoint(str(target)).files, vocabulary, 20))


TEXT_FILE = "data:text/csv;base64," + base64.b64encode("é,1".encode()).decode()
TEXT = {"type": "text", "text": "Body"}


@each_api
@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "output_text", "text": "Body"}, "Body"),
        ({"type": "tool_reference", "tool_name": "grep"}, "grep"),
        ({"type": "search_result", "title": "T", "source": "S", "content": [TEXT]}, "T\nS\nBody"),
        ({"type": "document", "source": {"type": "text", "data": "Body"}}, "Body"),
        ({"type": "document", "source": {"type": "content", "content": [TEXT]}}, "Body"),
        ({"type": "input_file", "filename": "a.csv", "file_data": TEXT_FILE}, "a.csv\né,1"),
        ({"type": "file", "file": {"file_data": TEXT_FILE}}, "é,1"),
        ({"degrees": -3}, '{"degrees":-3}'),
        ({"type": "hologram"}, "[hologram left out: this model cannot read it]"),
        ({"type": "text", "text": {"rows": 2}}, '{"rows":2}'),
        ({"type": "input_text", "text": None}, ""),
    ],
    ids=range(11),
)
def test_whatever_is_text_in_a_part_reaches_the_model(api, part, text):
    assert api([ASK, ASK | {"content": [part]}]).messages[-1].content == text


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ({"type": "forecast", "degrees": -3}, '{"type":"forecast","degrees":-3}'),
        ({"type": "audio", "data": "AAAA"}, "[audio left out: this model cannot read it]"),
    ],
)
def test_an_object_with_a_type_of_its_own_keeps_its_data(content, text):
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    requests = [
        chat([ASK, {"role": "tool", "tool_call_id": "a", "content": content}]),
        responses([ASK, {"type": "function_call_output", "call_id": "a", "output": content}]),
        messages([ASK, ASK | {"content": [result]}]),
    ]
    assert [request.messages[-1].content for request in requests] == [text] * 3


@each_api
@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "text": "", "image_url": {"url": "data:,A"}},
        {"type": "computer_screenshot", "image_url": "data:,A"},
        {"type": "image", "image": "data:,A"},
    ],
    ids=range(3),
)
def test_an_image_may_be_spelt_in_other_ways(api, part):
    assert [image.url for image in api([ASK | {"content": [part]}]).messages[0].images] == [
        "data:,A"
    ]


@each_api
def test_a_replayed_answer_may_have_no_content(api):
    assert turns_of(api([ASK, {"role": "assistant", "content": None}, ASK]))[-1] == ("user", "Go.")


def test_an_image_is_not_counted_until_a_verifier_says_how_it_is_read(jobs):
    texts, image = Texts(Models(("m",), ()), {"m": jobs}), {"images": [{"data": b"x"}]}
    assert texts["m"].tokenize(TokenizeRequest(messages=[ASK]))
    with pytest.raises(Unavailable):
        texts["m"].tokenize(TokenizeRequest(messages=[ASK, ASK | image]))


def test_photographs_do_not_overflow_a_stored_conversation():
    photo = {"type": "input_image", "image_url": "data:image/jpeg;base64," + "A" * (9 << 20)}
    data = json.dumps({"input": [ASK | {"content": [TEXT, photo]}] * 3}).encode()
    body, _ = Parser(Models(("m",), ()), strict=False).parse(ResponsesBody, data)
    [request], wanted = open_responses.generate_request({}, body)
    stored = GenerateRequest.FromString(wanted.conversation).messages
    assert [len(each.images) for each in request.messages] == [1, 1, 1]
    assert stored[1:] == request.messages[1:] and not stored[0].images
    assert stored[0].content == "Body\n[image left out: it was not stored]"


def test_parts_are_counted_before_they_are_read():
    with pytest.raises(InvalidRequest, match="content parts at most"):
        chat([ASK | {"content": [0] * 300_000}])


def test_items_of_other_providers_and_agents_are_text_or_skipped():
    task = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count."},
        {"type": "encrypted_content", "encrypted_content": "gAAAAABo"},
    ]
    items = [
        {"type": "function_call_output", "name": "alarm", "output": "Ring."},
        {"type": "compaction", "encrypted_content": "gAAAAABo"},
        {"type": "agent_message", "author": "/a", "recipient": "/b", "content": task},
        {"role": "assistant", "content": "One."},
        {"type": "image_generation_call", "id": "ig", "result": "AAAA"},
        {"type": "file_search_call", "id": "fs", "queries": ["q"]},
        {"role": "assistant", "content": "Two."},
        {"type": "mcp_call", "name": "roll", "arguments": "{}", "output": "6"},
    ]
    note = "[encrypted_content left out: this model cannot read it]"
    assert turns_of(responses(items)) == [
        ("user", "[output of alarm]\nRing."),
        ("user", f"[agent_message from /a to /b]\nTask:\nCount.\n{note}"),
        ("assistant", "One.\nTwo."),
        ("user", "[mcp_call of roll]\n6"),
    ]


def test_blocks_of_anthropics_own_tools_are_skipped():
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}},
        {"type": "code_execution_tool_result", "tool_use_id": "s", "content": {}},
        {"type": "text", "text": "Four.", "citations": []},
    ]
    request = messages([ASK, {"role": "assistant", "content": blocks}, ASK])
    assert turns_of(request)[1] == ("assistant", "Four.")


def test_a_loosely_replayed_chat_is_read():
    calls = [
        {"id": 7, "function": {"name": "lamp", "arguments": None}},
        {"id": "c", "type": "custom", "custom": {"name": "note", "input": "a\nb"}},
    ]
    request = chat(
        [
            ASK | {"images": ["AAAA"]},
            {"role": "assistant", "content": None, "audio": {"id": "a"}, "tool_calls": calls},
            {"role": "tool", "tool_call_id": 7, "content": {"on": True}},
            {"role": "assistant", "content": "It is", "prefix": True},
        ]
    )
    assert [(c.id, c.name, c.arguments) for c in request.messages[1].tool_calls] == [
        ("7", "lamp", ""),
        ("c", "note", '{"input":"a\\nb"}'),
    ]
    assert [image.url for image in request.messages[0].images] == ["data:;base64,AAAA"]
    assert (request.messages[2].content, request.continue_final_message) == ('{"on":true}', True)


def test_only_half_a_surrogate_pair_is_replaced():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["\ud83e", "\udd50", "\\", "ud83e", "udd50", "\0"], k=6))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert chat([ASK | {"content": text}]).messages[0].content == expected


def test_tools_come_in_items_too():
    later = {"type": "namespace", "name": "home", "tools": [FUNCTION]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [FUNCTION, later]},
        {"type": "tool_search_output", "tools": [later, {"type": "web_search"}]},
        ASK,
    ]
    for own in ([], [FUNCTION], [{"type": "web_search"}]):
        assert [tool.name for tool in responses(items, tools=own).tools] == ["lamp", "home.lamp"]


@each_api
def test_a_hosted_search_is_refused_only_if_it_is_all_that_was_asked_for(api):
    search = {"type": "web_search_20260209", "name": "web_search"}
    with pytest.raises(InvalidRequest, match="only tool is web_search_20260209, and this server"):
        api(tools=[search])
    assert not api(tools=[search], tool_choice="none").tools
    assert [tool.name for tool in api(tools=[search, {"name": "lamp"}]).tools] == ["lamp"]


def test_anthropics_client_tools_get_their_schemas():
    kinds = ["bash_20250124", "text_editor_20250124", "text_editor_20250728", "memory_20250818"]
    tools = messages(tools=[{"type": kind, "name": kind} for kind in kinds]).tools
    bash, old, new, memory = (json.loads(tool.parameters)["properties"] for tool in tools)
    assert bash.keys() == {"command", "restart"}
    assert "undo_edit" in old["command"]["enum"] and "undo_edit" not in new["command"]["enum"]
    assert new.keys() - old.keys() == {"insert_text"} and "old_path" in memory


@pytest.mark.parametrize("api", [chat, responses], ids=["chat", "responses"])
def test_openais_two_apis_take_each_others_tools(api):
    nested = {"type": "function", "function": {"name": "lamp", "parameters": LAMP}}
    named = [{"type": "function", "name": "lamp"}, {"function": {"name": "lamp"}}]
    first, second = (
        api(tools=[t], tool_choice=c) for t, c in zip([FUNCTION, nested], named, strict=True)
    )
    assert first == second and first.required_tool == "lamp"
    for choice in ("any", {"type": "any"}, {"type": "required"}):
        assert api(tools=[FUNCTION], tool_choice=choice).tool_choice == "required"


@each_api
def test_hints_and_neutral_values_change_nothing(api):
    hints = {"verbosity": "low", "stop": [""], "logit_bias": [], "metadata": {"n": 1, "b": True}}
    hints |= {"top_n_sigma": 0, "typical_p": 1.0, "length_penalty": 0.6, "chat_template": ""}
    assert api(**hints, include_reasoning=True, best_of=1, repetition_penalty=0) == api()


def test_llama_cpps_biases_and_limit_are_read():
    sampling = chat(logit_bias=[[5, 1.5], [6, False]], n_predict=-1, logprobs=3).sampling
    assert (dict(sampling.logit_bias), sampling.logprobs) == ({5: 1.5, 6: -100}, 3)
    assert not sampling.HasField("max_tokens")
    assert not chat(max_tokens=5, max_completion_tokens=-1).sampling.HasField("max_tokens")


SWITCHES = "{{ messages[0].content }} {{ enable_thinking }} {{ thinking }}"


@each_api
@pytest.mark.parametrize("on", [False, True])
def test_every_servers_thinking_switch_wins_over_the_default(api, on):
    rendering = chat_with(SWITCHES, default_variables=json.dumps({"thinking": not on}))
    effort = "high" if on else "none"
    for fields in (
        {"enable_thinking": on},
        {"thinking": on},
        {"thinking": {"type": "enabled" if on else "disabled"}},
        {"think": on},
        {"reasoning": {"enabled": on}},
        {"reasoning": {"effort": effort}},
        {"reasoning_effort": effort},
        {"chat_template_kwargs": {"enable_thinking": on}, "thinking": not on},
    ):
        assert rendering.render(api(**fields)) == f"Go. {on} {on}", fields
    default = not on and api is not messages  # on which thinking must be asked for
    assert rendering.render(api()) == f"Go. {default} {default}"


def test_an_effort_that_the_template_refuses_becomes_the_nearest():
    check = "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}"
    rendering = chat_with(check + "{% endif %}{{ reasoning_effort }} {{ enable_thinking }}")
    efforts = ["none", "minimal", "medium", "high", "max"]
    assert [rendering.render(chat(reasoning_effort=effort)) for effort in efforts] == [
        *("low False", "low True", "medium True", "xhigh True", "xhigh True")
    ]


def test_documents_reach_the_model_whether_the_template_knows_them_or_not():
    request = chat(documents=[{"title": "T", "text": "Body"}])
    assert chat_with("{{ documents[0].text }}").render(request) == "Body"
    assert '"text": "Body"}]\n</documents><|end|>' in chat_with(TEMPLATES["HERMES"]).render(request)


@pytest.mark.parametrize(
    "given",
    [
        {"type": "json_object", "schema": LAMP},
        {"type": "json_schema", "schema": LAMP},
        {"type": "json_schema", "json_schema": LAMP},
        {"json_schema": {"name": "lamp", "schema": LAMP}},
    ],
    ids=range(4),
)
def test_a_schema_is_found_wherever_clients_put_it(given):
    assert json.loads(chat(response_format=given).structured_output.json_schema) == LAMP


def test_a_format_that_lacks_its_schema_is_refused():
    with pytest.raises(InvalidRequest, match=r"response_format\.json_schema: is required"):
        chat(response_format={"type": "json_schema", "json_schema": {"name": "lamp"}})


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(jobs, vocabulary):
    tags = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    schema = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    wanted = {"type": "json_schema", "schema": schema | {"not": {"required": ["x"]}}}
    for strict in ({}, {"strict": True}):
        with pytest.raises(InvalidRequest, match="cannot be enforced"):
            jobs.prepare([chat(response_format=wanted | strict)], 4096)
    loose, grammars = wanted | {"strict": False}, Grammars(vocabulary)
    for request in (chat(response_format=loose), responses(text={"format": loose})):
        [job] = jobs.prepare([request], 4096)
        answers = ['{"tags": [1, 1]}', '{"tags": ["a"]}', "{}"]
        tokens = [vocabulary.tokenizer.encode(answer).ids for answer in answers]
        assert [accepts(grammars, job.opening.grammar, each) for each in tokens] == [1, 0, 0]


def test_truncation_drops_the_oldest_turns_and_keeps_the_task(jobs):
    def step(n):
        call = {"type": "function_call", "call_id": str(n), "name": f"Call{n}"}
        return [call, {"type": "function_call_output", "call_id": str(n), "output": "~" * 200}]

    def kept(context, truncation="auto"):
        items = [ASK | {"content": "Old" + "~" * 400}, {"role": "assistant", "content": "Reply"}]
        items += [ASK | {"content": "Task"}, *step(1), *step(2), *step(3)]
        request = responses(items, instructions="Rules", truncation=truncation, max_output_tokens=8)
        [job] = jobs.prepare([request], context)
        assert job.opening.sampling.max_tokens == 8
        prompt = jobs.detokenize(job.opening.prompt_token_ids)
        assert prompt.count("Call") == prompt.count("tool:")
        return [word for word in ("Rules", "Old", "Task", "Call1", "Call3") if word in prompt]

    assert kept(4096) == ["Rules", "Old", "Task", "Call1", "Call3"]
    assert kept(1100) == ["Rules", "Task", "Call1", "Call3"]
    assert kept(500) == ["Rules", "Task", "Call3"]
    for context, truncation in ((100, "auto"), (1100, "disabled")):
        with pytest.raises(ContextLengthExceeded):
            kept(context, truncation)


def test_a_limit_above_the_context_does_not_truncate_the_whole_prompt(jobs):
    request = chat([ASK | {"content": "~" * 999}], max_tokens=999, truncate_prompt_tokens=-1)
    [job] = jobs.prepare([request], 200)
    assert (len(job.opening.prompt_token_ids), job.opening.sampling.max_tokens) == (100, 100)
