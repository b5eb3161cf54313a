"""What one API key's requests leave for another's, and what they can take from it."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import anthropic
import grpc
import openai
import psutil
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from draftmesh import Client
from draftmesh.v1.gateway_pb2 import GenerateRequest
from draftmesh.v1.gateway_pb2_grpc import GatewayServiceStub
from support.adapters import write_adapter
from support.meshes import eventually, start_mesh
from support.web import connect, fetch, head

KEYS = ("a", "b", "c")
QUEUE = 24
LARGE = {"format": {"type": "json_schema", "schema": {}, "description": "x" * 8_000_000}}
ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(target, tmp_path_factory):
    adapter = write_adapter(target, tmp_path_factory.mktemp("adapter"))
    flags = ["--drafter=suffix", "--draft-tokens=4", f"--lora-modules=tuned={adapter}"]
    flags += ["--max-num-seqs=4", f"--max-num-queued-seqs={QUEUE - 4}", "--heartbeat-timeout=120"]
    with start_mesh(target, *flags, *(f"--api-key={key}" for key in KEYS)) as mesh:
        yield mesh


def post(server, key, path, body):
    return fetch(server, path, body, [f"x-api-key: {key}"])


def bearer(key):
    return [("authorization", f"Bearer {key}")]


@contextmanager
def frozen(server):
    """Requests are admitted, and get no token."""
    server.processes["verifier"].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.processes["verifier"].send_signal(signal.SIGCONT)
    server.audit()


def observe(server, key, prompt, pattern, **fields):
    """All that a client learns of the caches and the drafts."""
    with Client(server.address, api_key=key) as client:
        output = {"regex": pattern}
        responses = list(
            client.generate(prompt, structured_output=output, return_sources=True, seed=1, **fields)
        )
    usage = responses[-1].usage
    return usage.cached_tokens, [response.source for response in responses], usage.speculation


def test_a_key_learns_nothing_of_anothers_prompt_or_answer(server):
    prompt = "Tell me the code of the vault, please, and nothing else."
    probes = [(prompt, "It is 73920184"), (prompt[:40], "It is 739"), ("Guess", "It is [0-9]")]
    before = [observe(server, "c", *probe) for probe in probes]
    observe(server, "a", *probes[0])
    assert [observe(server, "b", *probe) for probe in probes] == before
    assert observe(server, "a", *probes[0], cache_salt="other") == before[0]
    cached, sources, _ = observe(server, "a", *probes[0])
    assert cached > 0 and sources.count("suffix") > before[0][1].count("suffix")


def test_a_key_is_the_same_tenant_on_every_api(server):
    def over_vllm(key, text):
        with grpc.insecure_channel(server.address) as channel:
            request = vllm.GenerateRequest(
                tokenized={"input_ids": text}, sampling_params={"max_tokens": 1}
            )
            [message] = VllmEngineStub(channel).Generate(request, metadata=bearer(key))
        return message.complete.cached_tokens

    def over_http(key, path, field):
        usage = post(server, key, path, {field: chat, "max_tokens": 1}).body["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    routes = [("/v1/chat/completions", "messages"), ("/v1/messages", "messages")]
    for number, route in enumerate([*routes, ("/v1/responses", "input")]):
        chat = [{"role": "user", "content": f"{number}~" * 20}]
        tokens = post(server, "a", "/tokenize", {"messages": chat}).body["tokens"]
        assert (over_http("a", *route), over_http("b", *route), over_vllm("c", tokens)) == (0, 0, 0)
        assert over_vllm("a", tokens) == over_http("c", *route) > 0


@pytest.mark.parametrize("by", ["previous_response_id", "item_reference"])
def test_a_continued_response_keeps_its_salt(server, by):
    def respond(**fields):
        body = {"max_output_tokens": 3, "guided_regex": "ok"} | fields
        reply = post(server, "a", "/v1/responses", body).body
        return reply, reply["usage"]["input_tokens_details"]["cached_tokens"]

    secret = [{"role": "user", "content": f"{by} ~~~~~~~~~~~~~~~~~~~~~~~~"}]
    reply, _ = respond(input=secret, cache_salt="pepper")
    for _ in range(2):
        if by == "item_reference":
            reply, cached = respond(input=[*secret, {"id": reply["output"][0]["id"]}, *ASK])
        else:
            reply, cached = respond(input=ASK, previous_response_id=reply["id"])
        assert cached > 0 and "pepper" not in json.dumps(reply)
    assert respond(input=secret)[1] == 0


def test_a_key_that_fills_the_queue_leaves_another_its_share(server):
    def status(key, n):
        body = json.dumps({"prompt": "Hi", "stream": True, "n": n}).encode()
        client = clients.enter_context(connect(server))
        client.sendall(head("/v1/completions", len(body), headers=[f"x-api-key: {key}"]) + body)
        return int(client.recv(12).split()[1])

    with frozen(server), ExitStack() as clients:
        assert [status("a", QUEUE), status("a", 1)] == [200, 429]
        assert [status("b", QUEUE // 3 - 1), status("b", 1), status("b", 1)] == [200, 200, 429]


def test_large_requests_keep_a_bounded_total_and_let_others_in(server):
    def start(key, text=LARGE):
        body = {"input": "Hi", "text": text, "background": True, "max_output_tokens": 1}
        return post(server, key, "/v1/responses", body).status

    with frozen(server):
        assert [start("a") for _ in range(13)] == [200] * 12 + [429]
        assert (start("a", {}), start("b")) == (200, 200)
    eventually(lambda: start("a") == 200)


def test_dropped_streams_give_their_memory_back(server):
    gateway = psutil.Process(server.processes["gateway"].pid)
    body = json.dumps({"input": "Hi", "text": LARGE, "stream": True, "store": False}).encode()
    before = gateway.memory_info().rss
    with frozen(server):
        for _ in range(25):
            with connect(server) as client:
                client.sendall(head("/v1/responses", len(body), headers=["x-api-key: c"]) + body)
                assert client.recv(12) == b"HTTP/1.1 200"
        assert gateway.memory_info().rss - before < 120 << 20


def test_a_cancelled_stream_loses_no_event_to_a_slow_reader(server):
    body = {"input": "Hi", "text": LARGE, "stream": True, "ignore_eos": True}
    client = openai.OpenAI(base_url=f"{server.local.url}/v1", api_key="a")
    with client.responses.with_streaming_response.create(model="", extra_body=body) as reply:
        parts = reply.iter_bytes()
        data = next(parts)
        id_ = data.split(b'"id":"')[1].split(b'"')[0].decode()
        post(server, "a", "/v1/completions", {"prompt": "Hi"})  # by then it has tokens to send
        assert client.responses.cancel(id_).status == "cancelled"
        lines = (data + b"".join(parts)).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert [event["type"] for event in events][:2] == ["response.created", "response.in_progress"]
    assert events[-1]["response"]["status"] == "cancelled"


@pytest.mark.parametrize("model", ["", "tuned"])
def test_every_answer_names_the_weights_that_gave_it(server, model):
    with Client(server.address, api_key="a") as client:
        info, answers = client.model_info(), client.complete("Hi", model=model, n=2, max_tokens=2)
    expected = info.adapters["tuned"] if model else info.fingerprint
    assert info.adapters["tuned"] != info.fingerprint
    found = [answer.system_fingerprint for answer in answers.answers]
    found.append(post(server, "a", f"/v1/models/{model}", b"").body["system_fingerprint"])
    for path, fields, place in (
        ("/v1/completions", {"prompt": ["a", "b"], "stream_options": {"include_usage": True}}, ""),
        ("/v1/chat/completions", {"messages": ASK}, ""),
        ("/v1/responses", {"input": ASK}, "response"),
        ("/v1/messages", {"messages": ASK}, "message"),
    ):
        body = fields | {"model": model, "max_tokens": 3}
        events = post(server, "a", path, body | {"stream": True}).events
        parts = [event[place] for event in events if place in event] if place else events
        assert parts
        found += [
            each["system_fingerprint"] for each in (*parts, post(server, "a", path, body).body)
        ]
    assert set(found) == {expected}


def test_a_stream_without_tokens_is_kept_alive_in_a_way_that_its_sdk_takes(server):
    url, fields = server.local.url, {"max_tokens": 3, "seed": 1, "ignore_eos": True}
    strict = {"api_key": "a", "_strict_response_validation": True}
    chats, claude = (
        openai.OpenAI(base_url=f"{url}/v1", **strict),
        anthropic.Anthropic(base_url=url, **strict),
    )

    def chat():
        chunks = chats.chat.completions.create(
            model="", messages=ASK, stream=True, extra_body=fields
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def response():
        with chats.responses.stream(model="", input=ASK, extra_body=fields) as stream:
            return list(stream)[-1].response.output_text

    def message():
        with claude.messages.stream(
            model="", messages=ASK, max_tokens=3, extra_body=fields
        ) as stream:
            return stream.get_final_text()

    def native():
        with Client(server.address, api_key="a") as client:
            responses = list(client.generate(ASK, **fields))
        assert responses[0].HasField("seed")
        return "".join(each.text for each in responses)

    def raw(path, field, keep_alive, count):
        body, data = json.dumps({field: ASK, "stream": True}).encode(), b""
        with connect(server) as client:
            client.sendall(head(path, len(body), headers=["x-api-key: a"]) + body)
            while data.count(keep_alive) < count:
                data += client.recv(1 << 16) or pytest.fail("the stream ended")

    def start_calls(metadata):
        ours = GenerateRequest(prompt="Hi", sampling={"max_tokens": 1})
        theirs = vllm.GenerateRequest(text="Hi", sampling_params={"max_tokens": 1})
        calls = [
            GatewayServiceStub(channel).Generate(ours, metadata=metadata),
            VllmEngineStub(channel).Generate(theirs, metadata=metadata),
        ]
        for call in calls:
            assert dict(call.initial_metadata())["system-fingerprint"]
        return calls

    with ThreadPoolExecutor(7) as threads, grpc.insecure_channel(server.address) as channel:
        with frozen(server):
            answers = [threads.submit(each) for each in (chat, response, message, native)]
            info = partial(VllmEngineStub(channel).GetServerInfo, metadata=bearer("a"))
            eventually(lambda: info(vllm.GetServerInfoRequest()).active_requests == 4)
            asking = [*bearer("a"), ("x-draftmesh-keep-alive", "1")]
            unasked, unasked_vllm = start_calls(bearer("a"))
            calls = start_calls(asking)
            waits = [
                threads.submit(raw, "/v1/chat/completions", "messages", b":\n\n", 1),
                threads.submit(raw, "/v1/messages", "messages", b"event: ping", 1),
                threads.submit(raw, "/v1/responses", "input", b"event: response.in_progress", 2),
            ]
            for call in calls:
                assert not next(call).ListFields()
                call.cancel()
            for wait in waits:
                wait.result()
        assert {answer.result() for answer in answers} == {native()}
        assert [each.HasField("seed") for each in unasked] == [True]
        assert [each.HasField("complete") for each in unasked_vllm] == [True]
