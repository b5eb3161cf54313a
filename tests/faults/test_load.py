import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import openai
import pytest

from draftmesh.v1.gateway_pb2 import GenerateRequest
from draftmesh.v1.gateway_pb2_grpc import GatewayServiceStub
from support.checkpoints import VOCAB_SIZE
from support.meshes import eventually
from support.scraping import scrape
from support.web import head

HELD = {"max_tokens": 20, "ignore_eos": True, "draft_tokens": 1, "temperature": 0}
# More than the buffers on the way hold.
BULKY = {"max_tokens": 250, "ignore_eos": True, "draft_tokens": 0, "logprobs": VOCAB_SIZE}


def outcomes(mesh, outcome):
    return scrape(mesh.local.url)("draftmesh_requests_total", outcome=outcome)


def test_past_the_queue_a_request_is_refused_with_a_hint(pair, puppet):
    """Two verifiers of two slots, and a queue of three."""
    with ThreadPoolExecutor(7) as threads, puppet.holding_at(0):
        held = [threads.submit(pair.ask, "Hi", **HELD) for _ in range(7)]
        eventually(lambda: scrape(pair.local.url)("draftmesh_open_requests") == 7)
        with pytest.raises(grpc.RpcError, match="max-num-queued-seqs") as refused:
            pair.ask("Hi")
        assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert dict(refused.value.trailing_metadata())["grpc-retry-pushback-ms"] == "1000"
        with pytest.raises(openai.RateLimitError) as refused:
            pair.openai().completions.create(model="", prompt="Hi", stream=True)
        assert refused.value.response.headers["retry-after"] == "1"
    assert [each.result() for each in held] == [pair.ask("Hi", **HELD)] * 7


def test_answers_count_against_the_queue_as_requests_do(pair, puppet):
    with puppet.holding_at(0):
        next(stream := pair.generate("Hi", n=9, **HELD))
        with pytest.raises(openai.RateLimitError):
            pair.openai().completions.create(model="", prompt="Hi", stream=True)
        stream.close()


def test_a_grpc_client_that_stops_reading_is_dropped_and_delays_no_one(pair):
    before = outcomes(pair, "deadline_exceeded")
    with grpc.insecure_channel(pair.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = GatewayServiceStub(channel).Generate(
            GenerateRequest(prompt="Hi", sampling=BULKY | {"n": 4})
        )
        assert len(pair.ask("Hi", **HELD).token_ids) == 20
        eventually(lambda: outcomes(pair, "deadline_exceeded") > before)
        pair.audit()
        with pytest.raises(grpc.RpcError):
            list(call)


@pytest.mark.parametrize("missing", [0, 1], ids=["reading", "sending"])
def test_an_http_client_that_stops_is_dropped_and_delays_no_one(pair, missing):
    before, url = scrape(pair.local.url)("draftmesh_requests_total"), urlsplit(pair.local.url)
    body = json.dumps(BULKY | {"prompt": "Hi", "stream": True, "n": 6})
    with socket.create_connection((url.hostname, url.port)) as client:
        client.sendall(head("/v1/completions", len(body) + missing) + body.encode())
        assert len(pair.ask("Hi", **HELD).token_ids) == 20
        eventually(lambda: scrape(pair.local.url)("draftmesh_requests_total") == before + 2, 60)
        assert scrape(pair.local.url)("draftmesh_open_requests") == 0
        pair.audit()
        assert client.recv(12) == (b"HTTP/1.1 408" if missing else b"HTTP/1.1 200")


def test_a_connection_that_sends_no_request_is_closed(pair):
    url = urlsplit(pair.local.url)
    with socket.create_connection((url.hostname, url.port), timeout=30) as client:
        client.sendall(b"POST /v1/compl")
        assert client.recv(1) == b""


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"structured_outputs": {"json": nested(101)}}, "nested 100 deep at most"),
        ({"structured_outputs": {"json": {"title": "x" * 600_000}}}, "524288 characters at most"),
        ({"structured_outputs": {"choice": ["x" * 1000] * 600}}, "over 524288 characters"),
        ({"logit_bias": dict.fromkeys(map(str, range(5000)), 1)}, "from 0 to 4096"),
        ({"prompt": ["a"] * 2000, "cache_salt": "x" * 20_000}, "once for each prompt"),
        ({"prompt": [5] * 2_100_000}, "values or commas at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_over_a_limit_is_told_the_limit(pair, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        pair.openai().completions.create(model="", prompt="Hi", extra_body=fields)


def test_a_schema_at_the_limit_of_depth_is_served(pair):
    assert pair.ask("Hi", structured_output={"json_schema": nested(100)}, max_tokens=1).text == "["
