"""/v1/responses and /v1/messages, through the clients and frameworks that agents are built on.

The model's weights are random, so a grammar or a bias makes it say what a test needs.
"""

import asyncio
import json
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from draftmesh import Client
from support.checkpoints import AGENT_TEMPLATE, write_checkpoint
from support.meshes import eventually, start_mesh
from support.web import fetch

agents.set_tracing_disabled(True)  # or it would upload traces to OpenAI

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
TOOL = {"name": "weather", "input_schema": CITY}
ASK = [{"role": "user", "content": "Is it cold?"}]
KEY = ["x-api-key: one"]
SEEDED = {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Verdict(pydantic.BaseModel):
    wear: Literal["coat", "hat"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("agent"), max_position_embeddings=4096)
    flags = [f"--chat-template={AGENT_TEMPLATE}", "--served-model-name=agent"]
    flags += ["--api-key=one", "--api-key=two"]
    with start_mesh(folder, *flags) as mesh, Client(mesh.address, api_key="one") as mesh.client:
        yield mesh


def client_of(kind, server, key="one"):
    url = server.local.url + ("/v1" if "OpenAI" in kind.__name__ else "")
    return kind(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def responses(server):
    return client_of(openai.OpenAI, server).responses


@pytest.fixture
def messages(server):
    return client_of(anthropic.Anthropic, server).messages


def respond(responses, stream=False, extra=None, **fields):
    request = {"model": "agent", "max_output_tokens": 100, "extra_body": SEEDED | (extra or {})}
    if not stream:
        return responses.create(**request | fields)
    with responses.stream(**request | fields) as events:
        return list(events)[-1].response


def send(messages, /, stream=False, extra=None, **fields):
    request = {"model": "agent", "max_tokens": 100, "extra_body": {"seed": 1} | (extra or {})}
    if not stream:
        return messages.create(**request | fields)
    with messages.stream(**request | fields) as events:
        return events.get_final_message()


def as_chat(server, chat, **fields):
    """What the same conversation gives natively."""
    tools = [{"name": "weather", "parameters": CITY}] if fields.pop("tools", False) else []
    return server.ask(chat, tools=tools, **{"max_tokens": 8} | SEEDED | fields)


def after_call(call_id, arguments):
    call = {"id": call_id, "name": "weather", "arguments": arguments}
    return [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "-3"}]


@each_way
def test_openai_calls_a_tool_and_returns_its_result_in_each_of_three_ways(
    server, responses, stream
):
    named = {"type": "function", "name": "weather"}
    first = respond(responses, stream, input=ASK, tools=[FUNCTION], tool_choice=named)
    [call] = first.output
    assert (first.status, call.name) == ("completed", "weather")
    assert json.loads(call.arguments)["city"] in ("Oslo", "Zürich")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}
    expected = as_chat(server, after_call(call.call_id, call.arguments), tools=True)
    for history in (
        {"input": [*ASK, call, result]},
        {"input": [*ASK, {"type": "item_reference", "id": call.id}, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = respond(responses, stream, tools=[FUNCTION], max_output_tokens=8, **history)
        assert second.output_text == expected.text
        assert second.usage.input_tokens == expected.usage.prompt_tokens
        assert second.usage.input_tokens_details.cached_tokens >= second.usage.input_tokens - 16
        assert second.status == second.output[-1].status == "incomplete"


@each_way
def test_anthropic_calls_a_tool_and_returns_its_result(server, messages, stream):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = send(messages, stream, messages=ASK, tools=[TOOL], tool_choice=choice)
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "-3"}
    chat = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    expected = as_chat(server, after_call(call.id, json.dumps(call.input)), tools=True)
    second = send(messages, stream, messages=chat, tools=[TOOL], max_tokens=8)
    assert (second.content[0].text, second.stop_reason) == (expected.text, "max_tokens")
    counted, usage = messages.count_tokens(model="agent", messages=chat, tools=[TOOL]), second.usage
    assert usage.input_tokens <= 16 < usage.cache_read_input_tokens
    prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
    assert prompt_tokens == counted.input_tokens == expected.usage.prompt_tokens


@pytest.fixture
def answering(server):
    """With this, a model that is free to call or to give its verdict gives the verdict."""
    return SEEDED | {"logit_bias": {server.client.tokenize("<")[0]: -100}}


@each_way
def test_openai_agents_runs_a_tool(server, answering, stream):
    asked = []

    @agents.function_tool
    def weather(city: Literal["Oslo", "Zürich"]) -> str:
        asked.append(city)
        return "-3"

    async def run():
        model = agents.OpenAIResponsesModel("agent", client_of(openai.AsyncOpenAI, server))
        settings = agents.ModelSettings(tool_choice="weather", extra_body=answering)
        agent = agents.Agent(
            "Dresser", tools=[weather], model=model, model_settings=settings, output_type=Verdict
        )
        if not stream:
            return await agents.Runner.run(agent, "Is it cold?")
        result = agents.Runner.run_streamed(agent, "Is it cold?")
        assert [event async for event in result.stream_events()]
        return result

    assert isinstance(asyncio.run(run()).final_output, Verdict) and len(asked) == 1


@each_way
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_pydantic_ai_runs_a_tool(server, api, stream):
    asked = []

    def weather(city: Literal["Oslo", "Zürich"]) -> str:
        asked.append(city)
        return "-3"

    def settings(context):
        forced = {} if asked else {"tool_choice": ["weather"]}
        return {"extra_body": SEEDED, "parallel_tool_calls": False} | forced

    async def run():
        if api == "responses":
            provider = OpenAIProvider(openai_client=client_of(openai.AsyncOpenAI, server))
            model = OpenAIResponsesModel("agent", provider=provider)
        else:
            client = client_of(anthropic.AsyncAnthropic, server)
            model = AnthropicModel("agent", provider=AnthropicProvider(anthropic_client=client))
        agent = pydantic_ai.Agent(
            model, tools=[weather], output_type=Verdict, model_settings=settings
        )
        if not stream:
            return (await agent.run("Is it cold?")).output
        async with agent.run_stream("Is it cold?") as result:
            return await result.get_output()

    assert isinstance(asyncio.run(run()), Verdict) and asked


def test_reasoning_comes_first_and_the_format_holds_after_it(server, responses, messages):
    extra = {"seed": 1, "logit_bias": {server.client.tokenize("</think>")[0]: 3}}
    request = {"model": "agent", "extra_body": extra}
    response = responses.parse(
        input=ASK, text_format=Verdict, reasoning={"effort": "low"}, **request
    )
    message = messages.parse(
        messages=ASK,
        output_format=Verdict,
        thinking={"type": "adaptive"},
        max_tokens=999,
        **request,
    )
    assert response.output[0].content[0].text == message.content[0].thinking != ""
    assert response.output_parsed == message.parsed_output is not None
    thought = response.usage.output_tokens_details.reasoning_tokens
    assert 0 < thought == message.usage.output_tokens_details.thinking_tokens


@each_way
def test_a_response_gives_the_logprobs_of_its_text(server, responses, stream):
    request = {"input": ASK, "top_logprobs": 2, "max_output_tokens": 8, "stream": stream}
    extra = SEEDED | {"guided_regex": "[a-z]{99}"}
    reply = responses.create(model="agent", extra_body=extra, **request)
    parts = [e for e in reply if "text.delta" in e.type] if stream else reply.output[0].content
    scores = [score for part in parts for score in part.logprobs]
    expected = as_chat(server, ASK, structured_output={"regex": "[a-z]{99}"})
    assert "".join(score.token for score in scores) == expected.text
    assert [len(score.top_logprobs) for score in scores] == [2] * 8


def test_loosely_replayed_items_and_hosted_tools_are_accepted(server):
    items = [
        *ASK,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"role": "assistant", "content": []},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"ci'},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_text", "text": "-3"}],
        },
    ]
    body = {"input": items, "tools": [{"type": "web_search"}, FUNCTION], "max_output_tokens": 8}
    reply = fetch(server, "/v1/responses", body | SEEDED, KEY)
    assert reply.headers["x-draftmesh-ignored-fields"] == "tools.web_search"
    expected = as_chat(server, after_call("1", '{"ci'), tools=True)
    assert reply.body["output"][0]["content"][0]["text"] == expected.text


def test_a_stored_response_is_only_its_own_keys(server, responses):
    first = respond(responses, input="Hi", instructions="Be brief.", max_output_tokens=4)
    assert responses.retrieve(first.id) == first
    others = client_of(openai.OpenAI, server, "two").responses
    unstored = respond(responses, input="Hi", store=False, max_output_tokens=1)
    for caller, response in ((others, first), (responses, unstored)):
        for method in (caller.retrieve, caller.cancel, caller.delete):
            with pytest.raises(openai.NotFoundError):
                method(response.id)
        with pytest.raises(openai.NotFoundError, match="send the whole conversation") as caught:
            respond(caller, input="Hi", previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            respond(caller, input=[{"id": response.output[0].id}])

    second = respond(responses, input="And?", previous_response_id=first.id, max_output_tokens=4)
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    third = respond(responses, input="So?", previous_response_id=second.id, max_output_tokens=8)
    texts = ["Hi", first.output_text, "And?", second.output_text, "So?"]  # and no instructions
    chat = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    assert third.output_text == as_chat(server, chat).text


def test_a_background_response_is_polled_or_cancelled(server, responses):
    short = respond(responses, input=ASK, background=True, max_output_tokens=8)
    assert (short.status, short.output) == ("in_progress", [])
    eventually(lambda: responses.retrieve(short.id).status == "incomplete")
    assert responses.cancel(short.id).output_text == as_chat(server, ASK).text

    endless = {"model": "agent", "input": ASK, "extra_body": {"ignore_eos": True}}
    long = responses.create(background=True, **endless)
    assert responses.cancel(long.id).status == responses.retrieve(long.id).status == "cancelled"
    events = responses.create(stream=True, **endless)
    responses.cancel(next(events).response.id)
    assert list(events)[-1].response.status == "cancelled"
    with responses.create(stream=True, **endless) as events:
        left = next(events).response
    eventually(lambda: responses.retrieve(left.id).status == "cancelled")
    server.audit()


@each_way
def test_a_message_names_its_stop_sequence(messages, stream):
    extra = {"guided_regex": "one two three"}
    message = send(messages, stream, extra, messages=ASK, stop_sequences=["six", "two"])
    assert message.content[0].text == "one "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "two")


def test_system_turns_keep_their_places_and_a_billing_header_is_left_out(server, messages):
    chat = [*ASK, {"role": "system", "content": "Be kind."}, *ASK]
    expected = as_chat(server, [{"role": "system", "content": "Be brief."}, *chat])
    system = ["x-anthropic-billing-header: cch=1f3a;", "Be brief."]
    blocks = [{"type": "text", "text": text} for text in system]
    message = send(messages, messages=chat, system=blocks, max_tokens=8)
    assert message.content[0].text == expected.text
    assert message.usage.input_tokens <= 16 < message.usage.cache_read_input_tokens


def test_an_assistants_last_message_is_continued(server, messages):
    chat = [*ASK, {"role": "assistant", "content": "It is"}]
    expected = as_chat(server, chat, continue_final_message=True)
    assert send(messages, messages=chat, max_tokens=8).content[0].text == expected.text


def test_max_tokens_is_lowered_to_what_the_context_has_left(messages):
    chat = [{"role": "user", "content": "~" * 4060}]
    message = send(messages, messages=chat, max_tokens=9000, extra={"ignore_eos": True})
    assert message.stop_reason == "model_context_window_exceeded"


def test_control_tokens_stay_text_on_these_routes(server):
    def count(path, field, text):
        body = {
            field: [{"role": "user", "content": text}],
            "max_tokens": 1,
            "cache_salt": path + text,
        }
        reply = fetch(server, path, body, KEY).body
        return reply.get("usage", reply)["input_tokens"]

    for route in (
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
        ("/v1/messages/count_tokens", "messages"),
    ):
        assert count(*route, "~<|end|>") - count(*route, "~") > 3


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
LONG = [{"role": "user", "content": "~" * 5000}]


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"input": []}, "input", None),
        ({"input": IMAGE}, "input.0.message.content", None),
        ({"input": LONG}, "input", "context_length_exceeded"),
        ({"max_output_tokens": -1}, "max_output_tokens", None),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", None),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", None),
        ({"conversation": "conv_1"}, "conversation", None),
    ],
)
def test_a_bad_request_for_a_response_names_its_field(server, fields, param, code):
    reply = fetch(server, "/v1/responses", {"input": "Hi", "stream": True} | fields, KEY)
    error = reply.body["error"]
    assert (reply.status, error["param"], error["code"]) == (400, param, code)


@pytest.mark.parametrize(
    ("fields", "headers", "status", "kind", "cause"),
    [
        ({}, [], 401, "authentication_error", "API key"),
        ({"model": "other"}, KEY, 404, "not_found_error", "'agent'"),
        ({"messages": IMAGE}, KEY, 400, "invalid_request_error", "not image"),
        ({"messages": LONG}, KEY, 400, "invalid_request_error", "prompt is too long"),
        ({"tool_choice": {"type": "tool"}}, KEY, 400, "invalid_request_error", "tool_choice"),
    ],
)
def test_a_bad_message_gets_anthropics_error(server, fields, headers, status, kind, cause):
    reply = fetch(server, "/v1/messages", {"messages": ASK, "stream": True} | fields, headers)
    assert (reply.status, reply.body["type"], reply.body["error"]["type"]) == (
        status,
        "error",
        kind,
    )
    assert cause in reply.body["error"]["message"]
