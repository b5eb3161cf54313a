"""Costly requests are refused or kept apart. `make isolation` has the times."""

import json
import signal
from contextlib import ExitStack

import grpc
import psutil
import pytest

from support.meshes import eventually
from support.scraping import scrape
from support.web import connect, fetch, head, read_reply

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
SHORT = {"prompt": "Hi", "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f"}}


def calling(count):
    return {"role": "assistant", "tool_calls": [TOOL] * count}


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"metadata": [[[[]]]] * 350_000}, "1048576 lists and objects at most"),
        ({"tools": [[[[]]]] * 90_000}, "tools: must have 262144 lists and objects at most"),
        ({"messages": HI * 16_385}, "at most 16384 items"),
        ({"tools": [TOOL] * 1025}, "at most 1024 items"),
        ({"messages": [calling(9000)] * 2}, "16384 at most, in all messages"),
        ({"messages": [calling(9000)] * 4}, "65536 objects at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_many_of_anything_are_refused_by_their_count(mesh, path, fields, cause):
    reply = fetch(mesh, path, {"messages": HI, "stream": True} | fields)
    assert reply.status == 400 and cause in reply.body["error"]["message"]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
        ("/v1/messages/count_tokens", "messages"),
    ],
)
def test_the_agents_apis_have_the_same_limits(mesh, path, field):
    for fields, cause in [
        ({"metadata": [[[[]]]] * 350_000}, "1048576 lists and objects at most"),
        ({"tools": [[[[]]]] * 90_000}, "tools: must have 262144 lists and objects at most"),
        ({field: HI * 16_385}, "16384"),
        ({"tools": [{"type": "custom", "name": "f"}] * 1025}, "1024"),
    ]:
        reply = fetch(mesh, path, {field: HI, "stream": True} | fields)
        assert reply.status == 400 and cause in reply.body["error"]["message"]


def test_a_field_that_is_not_read_is_not_parsed_or_counted_as_if_it_were(mesh):
    assert fetch(mesh, COMPLETIONS, SHORT | {"metadata": [[[[]]]] * 90_000}).status == 200


def test_grpc_has_the_same_limits(mesh):
    for call in (mesh.ask, mesh.client.tokenize):
        with pytest.raises(grpc.RpcError, match="messages: must be 16384 at most"):
            call(HI * 16_385)


def test_all_answers_prompt_logprobs_are_bounded_together(mesh):
    body = {"prompt": [[5] * 200] * 16, "n": 128, "prompt_logprobs": 20, "stream": True}
    assert fetch(mesh, COMPLETIONS, body).body["error"]["param"] == "prompt_logprobs"


def test_a_prompt_is_scored_once_for_all_its_answers(mesh):
    def ask(salt, **settings):
        return mesh.ask_n(
            [5, 6, 7] * 40, max_tokens=1, prompt_logprobs=2, cache_salt=salt, **settings
        )

    def hits():
        return scrape(mesh.local.url)("draftmesh_pool_hit_blocks_total", pool="target")

    [alone], before = ask("one"), hits()
    assert len(alone.prompt_logprobs) == 119
    assert [each.prompt_logprobs for each in ask("many", n=4)] == [alone.prompt_logprobs] * 4
    assert hits() - before >= 3 * (120 // 16)  # scoring cannot use cached blocks


def test_a_huge_body_is_refused_before_it_is_sent(mesh):
    with connect(mesh) as client:
        client.sendall(head(CHAT, 10**12))
        assert read_reply(client).status == 413


def test_unfinished_uploads_hold_no_place_in_the_queue(mesh):
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(connect(mesh)).sendall(head(CHAT, 100) + b"{")
        assert fetch(mesh, COMPLETIONS, SHORT).status == 200
        assert scrape(mesh.local.url)("draftmesh_open_requests") == 0


def test_pipelined_requests_are_both_answered(mesh):
    body = json.dumps(SHORT).encode()
    with connect(mesh) as client:
        for headers in ([], ["Connection: close"]):
            client.sendall(head(COMPLETIONS, len(body), headers=headers) + body)
        assert client.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_a_client_that_pipelines_and_leaves_stops_the_work(mesh):
    """With the drafter frozen and no draft timeout, only a close can free the blocks."""
    body = json.dumps({"prompt": "Hi", "ignore_eos": True}).encode()
    drafter = mesh.processes["drafter"]
    drafter.send_signal(signal.SIGSTOP)
    try:
        with connect(mesh) as client:
            client.sendall(2 * (head(COMPLETIONS, len(body)) + body))
            eventually(lambda: mesh.held_blocks() > 0)
        mesh.audit()
    finally:
        drafter.send_signal(signal.SIGCONT)


@pytest.fixture
def preparers(mesh):
    """The idle ones, which are the children of the gateway's fork server."""
    fetch(mesh, COMPLETIONS, SHORT)
    [fork_server] = psutil.Process(mesh.processes["gateway"].pid).children()
    return fork_server.children()


def test_the_gateway_answers_while_a_request_is_being_prepared(mesh, preparers):
    body = json.dumps(SHORT).encode()
    with connect(mesh) as client:
        for preparer in preparers:
            preparer.suspend()
        try:
            client.sendall(head(COMPLETIONS, len(body)) + body)
            eventually(lambda: scrape(mesh.local.url)("draftmesh_open_requests") == 1)
            assert mesh.client.model_info().name == "tiny"
        finally:
            for preparer in preparers:
                preparer.resume()
        assert read_reply(client).status == 200


def test_a_preparer_that_died_is_replaced(mesh, preparers):
    for preparer in preparers:
        preparer.kill()
    assert preparers and not psutil.wait_procs(preparers, 20)[1]
    assert fetch(mesh, COMPLETIONS, SHORT).status == 200
