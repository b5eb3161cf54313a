"""The unary call, and the token texts of logprobs."""

import asyncio
import signal

import grpc
import pytest

from draftmesh import AsyncClient, join
from draftmesh.v1.common_pb2 import Open
from gateway.errors import InvalidRequest
from gateway.frontends.grpc.native import _require_one_message
from support.web import fetch


def test_complete_gives_the_streams_answers_whole(mesh):
    settings = {"n": 3, "seed": 1, "max_tokens": 12, "logprobs": 1, "prompt_logprobs": 1}
    streamed = list(mesh.generate("Hello there", **settings))
    tokens = streamed[-1].usage.completion_tokens
    streamed[-1].ClearField("usage")
    completed = mesh.client.complete("Hello there", **settings)
    assert completed.answers[:] == [join(r for r in streamed if r.index == n) for n in range(3)]
    assert completed.usage.completion_tokens == tokens

    async def ask():
        async with AsyncClient(mesh.address) as client:
            return await client.complete("Hello there", **settings)

    assert asyncio.run(ask()).answers == completed.answers


def test_a_deadline_stops_its_work(mesh):
    """With the drafter frozen and no draft timeout, only a close can free the blocks."""
    mesh.processes["drafter"].send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            mesh.client.complete("Hi", ignore_eos=True, timeout=0.3)
        mesh.audit()
    finally:
        mesh.processes["drafter"].send_signal(signal.SIGCONT)


def test_more_logprobs_than_one_message_should_hold_are_refused():
    both = {"logprobs": 20, "prompt_logprobs": 20}
    _require_one_message(Open(sampling={"n": 128, "max_tokens": 390, "logprobs": 20}))
    _require_one_message(Open(sampling={"n": 128, "max_tokens": 131_072}))
    with pytest.raises(InvalidRequest, match="or use Generate"):
        _require_one_message(
            Open(prompt_token_ids=[5], sampling={"n": 128, "max_tokens": 390} | both)
        )


def test_logprobs_have_the_token_texts_that_http_has(mesh):
    settings = {"seed": 1, "max_tokens": 6, "logprobs": 3}
    [answer] = mesh.client.complete("Hi €", prompt_logprobs=3, **settings).answers
    body = {"prompt": "Hi €", "echo": True} | settings
    over_http = fetch(mesh, "/v1/completions", body).body["choices"][0]["logprobs"]
    entries = [*answer.prompt_logprobs, *answer.logprobs]
    assert [entry.token for entry in entries] == over_http["tokens"][1:]
    assert "bytes:\\xe2" in over_http["tokens"]
    for entry, top in zip(entries, over_http["top_logprobs"][1:], strict=True):
        assert entry.top_tokens[:] == list(top)[:3]
