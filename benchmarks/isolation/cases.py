"""The cases by name. Each is built only if it runs, since many take tens of megabytes."""

import json
from functools import partial

from benchmarks.isolation import requests
from benchmarks.isolation.requests import (
    CHAT,
    HI,
    MB,
    as_vllm,
    chat,
    complete,
    metadata,
    over_grpc,
    post,
    respond,
    to_messages,
)

OBJECT = '{"a":"bcdefghijkl","m":1.5}'
SCORES = {"n": 128, "prompt_logprobs": 20, "max_tokens": 1}


def wide_tools(field, **fields):
    """A thousand, each with a schema of a thousand objects."""
    parameters = {"anyOf": [json.loads(OBJECT)] * 1000}
    return [{"name": f"f{n}", field: parameters} | fields for n in range(1000)]


def tools(count):
    return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]


def calls(count):
    return [*HI, {"role": "assistant", "tool_calls": tools(count)}]


def user(text):
    return [{"role": "user", "content": text}]


def schema(count, kind="boolean"):
    properties = {f"p{n}": {"type": kind} for n in range(count)}
    return {"json": {"type": "object", "properties": properties, "additionalProperties": False}}


def patterns(count):
    properties = {f"p{n}": {"type": "string", "pattern": f"a{n}[b-z]+"} for n in range(count)}
    return {"json": {"type": "object", "properties": properties, "required": list(properties)}}


def ids(count, first=200):
    return list(range(first, first + count))


def scored(method="Generate", **changes):
    return over_grpc(method, prompt_token_ids=ids(1000), sampling=SCORES | changes)


TO_SERVE = {
    "the first grammar": lambda: chat(structured_outputs={"regex": "[a-z]+"}),
    "a choice of 2,001": lambda: chat(structured_outputs={"choice": [*map(str, ids(2001))]}),
    "700 optional properties": lambda: chat(structured_outputs=schema(700)),
    "1,000 patterns": lambda: chat(structured_outputs=patterns(1000)),
    "a million empty lists": lambda: metadata("[]", MB),
    "a million objects": lambda: metadata(OBJECT, MB),
    "500,000 unknown fields": lambda: chat(**{f"x{n}": 1 for n in range(500_000)}),
    "1 MB to /tokenize": lambda: post("/tokenize", {"prompt": "a b " * 250_000}),
    "n 128 with prompt_logprobs": lambda: complete(prompt=ids(1000), **SCORES),
    "prompt_logprobs, gRPC": scored,
    "prompt_logprobs, unary gRPC, n 48": lambda: scored("Complete", n=48),
    "prompt_logprobs, vLLM's gRPC": lambda: as_vllm(
        tokenized={"input_ids": ids(1000)}, sampling_params=SCORES
    ),
    "n 128 with logprobs": lambda: chat(n=128, logprobs=True, top_logprobs=20, stream=False),
    "a prediction for 512 prompts": lambda: complete(
        prompt=["a"] * 512, prediction={"content": "a b " * 15_000}
    ),
    "n 128 on 20,000 tokens": lambda: complete(prompt=ids(20_000), n=128),
    "2,048 prompts": lambda: complete(prompt=[ids(16, n) for n in range(2048)]),
    "8 times a million objects": lambda: requests.at_once(8, metadata(OBJECT, MB)),
    "beside 1,088 uploads of a byte": lambda: requests.beside_uploads(1088, 1),
    "beside 30 unfinished uploads": lambda: requests.beside_uploads(30, 31 * MB),
    "100 KB in chunks of a byte": lambda: requests.in_one_byte_chunks(100_000),
    "two pipelined, then gone": requests.pipelined_and_gone,
}
TO_REFUSE = {
    "12,000 properties": lambda: chat(structured_outputs=schema(12_000)),
    "a schema of 5 MB": lambda: chat(structured_outputs=patterns(100_000)),
    "30 MB of nested lists": lambda: metadata("[" * 15 + "]" * 15, MB),
    "400,000 messages": lambda: chat(messages=HI * 400_000),
    "400,000 messages, /tokenize": lambda: post("/tokenize", {"messages": HI * 400_000}),
    "400,000 messages, gRPC": lambda: over_grpc(messages=HI * 400_000),
    "16,000 messages": lambda: chat(messages=HI * 16_000),
    "16,000 messages, a quadratic template": lambda: chat(
        messages=HI * 16_000, chat_template_kwargs={"slow": True}
    ),
    "400,000 items, /v1/responses": lambda: respond(input=HI * 400_000),
    "30,000 items, /v1/responses": lambda: respond(input=HI * 30_000),
    "28 MB of tools, /v1/responses": lambda: respond(
        tools=wide_tools("parameters", type="function")
    ),
    "metadata, /v1/responses": lambda: respond(metadata={"a": ["b" * 9] * 600_000}),
    "400,000 messages, /v1/messages": lambda: to_messages(messages=HI * 400_000),
    "a million blocks, /v1/messages": lambda: to_messages(messages=user([{}] * MB)),
    "28 MB of tools, /v1/messages": lambda: to_messages(tools=wide_tools("input_schema")),
    "100,000 tools": lambda: chat(tools=tools(100_000)),
    "200,000 tool calls": lambda: chat(messages=calls(200_000)),
    "a million biases": lambda: chat(logit_bias=dict.fromkeys(range(MB), 1)),
    "a million biases, gRPC": lambda: over_grpc(
        prompt="Hi", sampling={"logit_bias": dict.fromkeys(range(MB), 1)}
    ),
    "a million bad token ids": lambda: chat(stop_token_ids=[2**40] * MB),
    "a prompt of 1 MB": lambda: chat(messages=user("a b " * 250_000)),
    "a prompt of 30 MB": lambda: chat(messages=user("a" * 30 * MB)),
    "a Content-Length of 1 TB": lambda: partial(
        requests.exchange, requests.head(CHAT, f"Content-Length: {10**12}")
    ),
    "prompt_logprobs, unary gRPC": lambda: scored("Complete"),
    "prompt_logprobs, 8,000 tokens": lambda: complete(prompt=ids(8000), **SCORES),
}
WITH_SELF = {
    f"n {n} with 64 draft tokens": partial(
        chat, n=n, draft_tokens=64, max_tokens=72, ignore_eos=True
    )
    for n in (4, 16, 32, 63)
}
WITH_HARMONY = {"beside 8 long Harmony chats": lambda: requests.beside_long_chats(8, 434_000)}
BACKGROUND = {"200 background responses": lambda: requests.in_background(200, stream=False)}
DROPPED = {"210 dropped streams": lambda: requests.in_background(210, stream=True)}
