"""What real clients ask for, through the official clients. Grammars decide the answers."""

import json

import anthropic
import openai
import pytest

from support.checkpoints import AGENT_TEMPLATE, write_checkpoint
from support.meshes import start_mesh

CONTEXT = 2048
ASK = [{"role": "user", "content": "Write it down."}]
NOTE = "Oil the hinge, sweep the yard, and bring in the washing."
SAVE = {"type": "object", "properties": {"note": {"const": NOTE}}, "required": ["note"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("agent"), max_position_embeddings=CONTEXT)
    flags = [f"--chat-template={AGENT_TEMPLATE}", "--served-model-name=m"]
    flags += ['--default-chat-template-kwargs={"enable_thinking": false}']
    with start_mesh(folder, *flags) as mesh:
        yield mesh


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.local.url}/v1", api_key="unused", max_retries=0)


@pytest.mark.parametrize("limit", [32_000, -1])
def test_a_limit_is_only_an_upper_bound(client, limit):
    request = {"model": "m", "max_tokens": limit, "extra_body": {"ignore_eos": True}}
    long = [{"role": "user", "content": "~" * (CONTEXT - 70)}]
    for reply in (
        client.chat.completions.create(messages=long, **request),
        client.completions.create(prompt=[5] * (CONTEXT - 30), **request),
    ):
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_a_message_of_no_tokens_fills_the_cache(server):
    messages = anthropic.Anthropic(base_url=server.local.url, api_key="unused").messages
    request = {"model": "m", "messages": [{"role": "user", "content": "^" * 99}], "max_tokens": 0}
    first = messages.create(**request)
    with messages.stream(**request) as stream:
        second = stream.get_final_message()
    for each in (first, second):
        assert (each.content, each.stop_reason, each.usage.output_tokens) == ([], "max_tokens", 0)
    assert first.usage.cache_read_input_tokens < 90 < second.usage.cache_read_input_tokens


def test_input_tokens_are_counted_as_a_response_counts_them(client):
    first = client.responses.create(model="m", input="Hi", max_output_tokens=4)
    tools = [{"type": "function", "name": "save", "parameters": SAVE}]
    request = {"model": "m", "input": ASK, "instructions": "Be brief.", "tools": tools}
    for more in ({}, {"previous_response_id": first.id}):
        counted = client.responses.input_tokens.count(**request, **more)
        usage = client.responses.create(max_output_tokens=1, **request, **more).usage
        assert (counted.object, counted.input_tokens) == (
            "response.input_tokens",
            usage.input_tokens,
        )
    assert client.responses.input_tokens.count(input="~" * 9000).input_tokens > 9000


def test_a_call_that_is_held_to_its_schema_streams(server, client):
    def pieces(**extra):
        request = {"model": "m", "extra_body": {"draft_tokens": 0, "return_sources": True} | extra}
        tools = [{"name": "save", "input_schema": SAVE}]
        messages = anthropic.Anthropic(base_url=server.local.url, api_key="unused").messages
        choice = {"type": "tool", "name": "save"}
        with messages.stream(
            messages=ASK, tools=tools, tool_choice=choice, max_tokens=200, **request
        ) as stream:
            first = [event.partial_json for event in stream if event.type == "input_json"]
            assert stream.get_final_message().content[0].input == {"note": NOTE}
        tools = [{"type": "function", "name": "save", "parameters": SAVE}]
        choice = {"type": "function", "name": "save"}
        with client.responses.stream(input=ASK, tools=tools, tool_choice=choice, **request) as s:
            second = [event.delta for event in s if event.type.endswith("arguments.delta")]
        assert json.loads("".join(first)) == json.loads("".join(second)) == {"note": NOTE}
        return len(first), len(second)

    assert min(pieces()) > 1
    assert pieces(stop=["never"]) == (1, 1)  # a stop string could break the call off


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_calls_a_custom_tool(server, client, stream):
    [quote] = server.client.tokenize('"')
    reply = client.chat.completions.create(
        model="m",
        messages=ASK,
        tools=[{"type": "custom", "custom": {"name": "shout", "format": {"type": "text"}}}],
        tool_choice={"type": "custom", "custom": {"name": "shout"}},
        logit_bias={quote: 100},
        stream=stream,
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    turns = [(each.delta if stream else each.message).to_dict(warnings=False) for each in choices]
    [call] = [call for turn in turns for call in turn.get("tool_calls", [])]
    assert (call["type"], call["custom"]) == ("custom", {"name": "shout", "input": ""})
    assert choices[-1].finish_reason == "tool_calls"


def test_thinking_is_off_by_the_flag_and_bounded_or_hidden_by_the_request(server, client):
    [end] = server.client.tokenize("</think>")

    def answer(**extra):
        extra |= {"guided_choice": ["yes"], "seed": 1}
        reply = client.chat.completions.create(
            model="m", messages=ASK, logit_bias={end: -100}, max_tokens=40, extra_body=extra
        )
        [choice], details = reply.choices, reply.usage.completion_tokens_details
        return (
            choice.message.content,
            hasattr(choice.message, "reasoning"),
            details.reasoning_tokens,
        )

    assert answer() == ("yes", False, 0)
    assert answer(enable_thinking=True) == ("", True, 40)
    bounded = {"enable_thinking": True, "thinking_token_budget": 12}
    assert answer(**bounded) == answer(**bounded, draft_tokens=0) == ("yes", True, 13)
    assert answer(**bounded, include_reasoning=False) == ("yes", False, 13)


def test_logprobs_name_tokens_by_id_and_the_start_token_is_optional(server, client):
    def prompt_tokens(**extra):
        extra |= {"return_tokens_as_token_ids": True}
        request = {"model": "m", "prompt": "Hi", "max_tokens": 0, "echo": True, "logprobs": 0}
        return client.completions.create(**request, extra_body=extra).choices[0].logprobs.tokens

    for add in (True, False):
        body = {"prompt": "Hi", "add_special_tokens": add}
        ids = client.post(f"{server.local.url}/tokenize", cast_to=object, body=body)["tokens"]
        assert prompt_tokens(add_special_tokens=add) == [f"token_id:{each}" for each in ids]
