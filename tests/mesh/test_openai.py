"""The official client against a real mesh."""

import http.client
import json
import signal
from urllib.parse import urlsplit

import openai
import pytest

from support.checkpoints import VOCAB_SIZE
from support.meshes import eventually

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"model": "tiny", "seed": 3, "max_tokens": 20}
IDS = {"return_token_ids": True}


@pytest.fixture
def client(mesh):
    return mesh.openai()


def send(mesh, path, body, method="POST"):
    connection = http.client.HTTPConnection(urlsplit(mesh.local.url).netloc, timeout=60)
    connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body))
    return connection


def call(mesh, path, body=None, method="POST"):
    response = send(mesh, path, body, method).getresponse()
    return response.status, json.loads(response.read() or "null")


def test_chat_is_the_native_answer_streamed_or_not(client, mesh):
    extra = {"top_k": 40, "repetition_penalty": 1.2}
    native = mesh.ask_n(HELLO, n=2, seed=3, max_tokens=20, logit_bias={70: 2}, **extra)
    request = SEEDED | {
        "messages": HELLO,
        "n": 2,
        "logit_bias": {"70": 2},
        "extra_body": extra | IDS,
    }
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (
        whole.usage.total_tokens == len(mesh.client.tokenize(HELLO)) + native[0].completion_tokens
    )
    assert whole.usage.speculation["accepted"] == native[0].speculation.accepted > 0
    assert native[0].text != native[1].text
    for choice, answer in zip(whole.choices, native, strict=True):
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert (
            choice.message.content == "".join(p.delta.content or "" for p in pieces) == answer.text
        )
        assert (
            choice.token_ids == [token for p in pieces for token in p.token_ids] == answer.token_ids
        )
        assert choice.logprobs.content == [entry for p in pieces for entry in p.logprobs.content]
        assert [p.delta.role for p in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [p.finish_reason for p in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert spelled.decode(errors="replace") == mesh.client.detokenize(answer.token_ids)


def test_what_real_clients_send_means_the_same(client):
    def text(**request):
        return (
            client.chat.completions.create(model="tiny", seed=3, **request)
            .choices[0]
            .message.content
        )

    plain = [{"role": "system", "content": "A\nB"}, *HELLO]
    parts = [{"role": "developer", "content": [{"type": "text", "text": t} for t in "AB"]}, *HELLO]
    nulls = dict.fromkeys(["n", "top_p", "tools", "logit_bias", "top_logprobs", "audio", "stream"])
    assert text(messages=plain, max_tokens=30, stop=["zz"]) == text(
        messages=parts,
        max_completion_tokens=30,
        stop="zz",
        user="someone",
        metadata={"a": "b"},
        modalities=["text"],
        response_format={"type": "text"},
        extra_body=nulls,
    )
    bare = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=0, **SEEDED)
    assert {len(entry.top_logprobs) for entry in bare.choices[0].logprobs.content} == {0}


def test_completions_take_lists_of_texts_and_of_ids(client, mesh):
    prompts = ["one", "the other"]
    expected = [a.text for p in prompts for a in mesh.ask_n(p, n=2, seed=3, max_tokens=16)]
    ids = [mesh.client.tokenize(prompt) for prompt in prompts]
    for prompt, count in [(prompts, 4), (ids, 4), (prompts[0], 2), (ids[0], 2)]:
        request = {"model": "tiny", "prompt": prompt, "n": 2, "seed": 3}
        assert [choice.text for choice in client.completions.create(**request).choices] == expected[
            :count
        ]
        streamed = [""] * count
        for chunk in client.completions.create(**request, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == expected[:count]


def test_echo_scores_a_text_as_it_was_scored_when_generated(client, mesh):
    request = {"model": "tiny", "echo": True, "logprobs": 2, "temperature": 0}
    letters = IDS | {"structured_outputs": {"regex": "[a-z ]{99}"}}
    first = client.completions.create(
        prompt="the café", max_tokens=9, extra_body=letters, **request
    )
    [choice] = first.choices
    scores = choice.logprobs
    assert choice.text.startswith("the café")
    assert len(scores.tokens) == first.usage.total_tokens
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text.startswith("é" if token.startswith("bytes:") else token, offset)
    for token, logprob, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob
    ids = choice.prompt_token_ids + choice.token_ids
    [again] = client.completions.create(prompt=ids, max_tokens=0, **request).choices
    assert (again.text, again.logprobs) == (choice.text, scores)


def test_prompt_logprobs_have_vllms_shape(client):
    extra = IDS | {"prompt_logprobs": 1}
    answer = client.chat.completions.create(messages=HELLO, extra_body=extra, **SEEDED)
    first, *rest = answer.prompt_logprobs
    assert first is None
    for token, entry in zip(answer.prompt_token_ids[1:], rest, strict=True):
        assert str(token) in entry
        assert max(entry.values(), key=lambda e: e["logprob"])["rank"] == 1


def test_models_health_and_tokenizing(client, mesh):
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("tiny").id]
        == ["tiny"]
    )
    assert call(mesh, "/health", method="GET") == (200, None)
    _, tokenized = call(mesh, "/tokenize", {"messages": HELLO})
    assert tokenized["tokens"] == mesh.client.tokenize(HELLO)
    text = "<|start|>user\nHello<|end|>\n<|start|>assistant\n"
    assert call(mesh, "/detokenize", {"tokens": tokenized["tokens"]}) == (200, {"prompt": text})
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"
    assert call(mesh, "/nowhere")[1]["error"]["message"] == "Not Found"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"n": 0}, "n must be from 1 to 128"),
        ({"presence_penalty": 3}, "presence_penalty must be from -2 to 2"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias token ids must be from 0 to 319"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a"),
        ({"stop": ["x" * 1025]}, "stop strings' length must be from 1"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens: must be from 0 to max_tokens, 8"),
        ({"max_tokens": 2**40}, "max_tokens: "),
        ({"temperature": "warm"}, "temperature: "),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ({"best_of": 3}, "best_of: is not supported"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "cat", "content": "Hi"}]}, "messages[0].role: must be one of"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not image_url"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "the prompt is too long"),
        ({"tool_choice": "required"}, "tool_choice: required needs tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "'f' is not a tool"),
        ({"tool_choice": {"type": "function", "function": {"name": ""}}}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools: a name must be"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema: is required"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs: cannot be enforced"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs: messages"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_before_its_stream_starts(mesh, fields, message):
    status, body = call(mesh, "/v1/chat/completions", {"messages": HELLO, "stream": True} | fields)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert message in body["error"]["message"]
    assert body["error"]["param"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b"\xff",
        b'{"prompt": "\\ud80"}',
        b'{"prompt": "a", "top_p": NaN}',
        b"[" * 9999,
    ]
    + [
        json.dumps({"prompt": p}).encode()
        for p in ("", [], [[]], [-1], [999], [1, "a"], 5, ["a", ""])
    ],
    ids=lambda body: str(body[:30]),
)
def test_a_bad_body_is_refused(mesh, body):
    status, answer = call(mesh, "/v1/completions", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_goes_away_stops_the_work(mesh, stream):
    """With the drafter frozen and no draft timeout, only a close can free the blocks."""
    drafter = mesh.local.supervisor.processes["drafter"]
    drafter.send_signal(signal.SIGSTOP)
    try:
        connection = send(
            mesh, "/v1/completions", {"prompt": "Hi", "ignore_eos": True, "stream": stream}
        )
        eventually(lambda: mesh.held_blocks() > 0)
        connection.close()
        mesh.audit()
    finally:
        drafter.send_signal(signal.SIGCONT)


def test_what_other_frameworks_send_is_taken(mesh):
    """An offer of HTTP/2 as from Java; extra keys as from lm-evaluation-harness and LiteLLM."""
    messages = [HELLO[0] | {"type": "text", "provider_specific_fields": {"refusal": None}}]
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    connection = http.client.HTTPConnection(urlsplit(mesh.local.url).netloc, timeout=60)
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(SEEDED | {"messages": messages}), upgrade
    )
    [choice] = json.load(connection.getresponse())["choices"]
    assert choice["message"]["content"] == mesh.ask(HELLO, seed=3, max_tokens=20).text
