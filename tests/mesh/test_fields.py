"""Fields and routes that clients of OpenAI, vLLM, SGLang and llama.cpp expect."""

import json
from importlib.metadata import version

import pytest

from support.checkpoints import CHAT_TEMPLATE, END
from support.web import fetch

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
IGNORED = "x-draftmesh-ignored-fields"
LAMP = {
    "name": "lamp",
    "parameters": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    },
}


def complete(mesh, **fields):
    body = {"prompt": "Hi", "temperature": 0, "return_token_ids": True} | fields
    reply = fetch(mesh, COMPLETIONS, body)
    assert (reply.status, reply.headers[IGNORED]) == (200, None), reply.data
    return reply.body["choices"][0]


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_change_nothing_and_are_named(mesh, stream):
    plain = {"messages": HELLO, "seed": 1, "max_tokens": 4, "stream": stream}
    odd = {"messages": [HELLO[0] | {"id": "m1"}], "a\r\nb: é": 1, "user": "me"}
    first, second = (fetch(mesh, CHAT, body) for body in (plain, plain | odd))
    assert (first.headers[IGNORED], second.headers[IGNORED]) == (None, "a%0D%0Ab%3A%20%C3%A9, id")

    def text(reply):
        if stream:
            return "".join(e["choices"][0]["delta"].get("content", "") for e in reply.events)
        return reply.body["choices"][0]["message"]["content"]

    assert text(first) == text(second)


@pytest.mark.parametrize(
    "field",
    [{"use_beam_search": True}, {"mirostat": 2}, {"modalities": ["audio"]}, {"suffix": "a"}],
    ids=str,
)
def test_a_known_field_that_we_lack_is_refused(mesh, field):
    error = fetch(mesh, CHAT, {"messages": HELLO} | field).body["error"]
    assert error["message"] == f"{next(iter(field))}: is not supported"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 9}, {"repetition_penalty": 9}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"guided_regex": "[xy]{5}"}, {"structured_outputs": {"regex": "[xy]{5}"}}),
        ({"guided_choice": ["x", "y"]}, {"structured_outputs": {"choice": ["x", "y"]}}),
        ({"guided_json": {"enum": [7]}}, {"structured_outputs": {"json": {"enum": [7]}}}),
    ],
    ids=str,
)
def test_another_servers_name_acts_as_ours(mesh, theirs, ours):
    answers = [complete(mesh, prompt="the " * 9, seed=1, **f) for f in (theirs, ours, {})]
    assert answers[0] == answers[1] != answers[2]


def test_stop_reason_is_the_requests_own_string_or_token(mesh):
    def ending(**fields):
        choice = complete(mesh, structured_outputs={"choice": ["x;y"]}, **fields)
        return choice["text"], choice["finish_reason"], choice["stop_reason"]

    [semicolon] = mesh.client.tokenize(";")
    kept = {"include_stop_str_in_output": True}
    assert ending() == ("x;y", "stop", None)
    assert ending(max_tokens=1) == ("x", "length", None)
    assert ending(stop=["z", ";"]) == ("x", "stop", ";")
    assert ending(stop=";", **kept) == ("x;", "stop", ";")
    assert ending(stop_token_ids=[semicolon]) == ("x", "stop", semicolon)
    assert ending(stop_token_ids=[semicolon], **kept) == ("x;", "stop", semicolon)


def test_special_tokens_show_on_request(mesh):
    forced = {"allowed_token_ids": [1], "max_tokens": 2}
    assert complete(mesh, **forced)["text"] == ""
    assert complete(mesh, skip_special_tokens=False, **forced)["text"] == "<|start|>" * 2


def test_a_bad_word_never_comes(mesh):
    letters = {"allowed_token_ids": mesh.client.tokenize("xy"), "temperature": 50, "seed": 1}
    assert "xy" in complete(mesh, **letters)["text"]
    assert "xy" not in complete(mesh, bad_words=["xy"], **letters)["text"]


def test_a_prompt_is_truncated_from_the_left_however_long(mesh):
    prompt = "x" * 50_000 + "yz;"
    kept = complete(mesh, prompt=prompt, truncate_prompt_tokens=3)["prompt_token_ids"]
    assert kept == mesh.client.tokenize("yz;")
    fitted = complete(mesh, prompt=prompt, truncate_prompt_tokens=-1, max_tokens=6)
    assert len(fitted["prompt_token_ids"]) == 250


def test_every_chunk_can_carry_the_usage_so_far(mesh):
    body = {"prompt": [5, 6], "ignore_eos": True, "return_token_ids": True, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    count = 0
    for event in fetch(mesh, COMPLETIONS, body | {"stream_options": options}).events:
        count += sum(len(choice["token_ids"]) for choice in event["choices"])
        assert (event["usage"]["completion_tokens"], event["usage"]["prompt_tokens"]) == (count, 2)
    assert count == 16


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [5] * 256}, {"prompt": "x" * 50_000}, {"prompt": "x" * 2**21}],
    ids=["tokens", "text", "characters"],
)
def test_an_overflowing_context_has_openais_code(mesh, fields):
    reply = fetch(mesh, COMPLETIONS, {"prompt": "Hi"} | fields)
    assert (reply.status, reply.body["error"]["code"]) == (400, "context_length_exceeded")


def test_the_callers_request_id_comes_back_if_it_is_plain(mesh):
    def ids(given, **fields):
        reply = fetch(mesh, COMPLETIONS, {"prompt": "Hi"} | fields, [f"x-request-id: {given}"])
        return reply.headers["x-request-id"], reply.body.get("id")

    assert ids("job-7") == ("job-7", "cmpl-job-7")
    assert ids("job-7", n=0) == ("job-7", None)
    made, in_body = ids('<b> "7"')
    assert made.isalnum() and in_body == f"cmpl-{made}"


def test_version_and_tokenizer_info_and_no_cors_by_default(mesh):
    reply = fetch(mesh, "/version", headers=["origin: https://app.example"])
    assert reply.body == {"version": version("draftmesh")}
    assert "access-control-allow-origin" not in reply.headers
    info = fetch(mesh, "/tokenizer_info").body
    assert (info["bos_token"], info["chat_template"]) == ("<|start|>", CHAT_TEMPLATE)
    assert fetch(mesh, "/tokenize", {"prompt": info["eos_token"]}).body["tokens"] == [END]


def test_a_thinking_part_is_an_earlier_turns_reasoning(mesh):
    def tokens(content):
        messages = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
        return fetch(mesh, "/tokenize", {"messages": messages}).body["tokens"]

    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}]
    assert tokens(parts) == tokens("Hi.")


def test_the_deprecated_functions_are_tools(mesh):
    body = {"messages": HELLO, "functions": [LAMP], "function_call": {"name": "lamp"}}
    [choice] = fetch(mesh, CHAT, body | {"truncate_prompt_tokens": 50}).body["choices"]
    call = choice["message"]["function_call"]
    assert (choice["finish_reason"], call["name"]) == ("function_call", "lamp")
    assert json.loads(call["arguments"]).keys() == {"on"}
