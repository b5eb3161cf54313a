"""What one costly request does to another client's stream. docs/reliability.md explains.

Starts a mesh on loopback, and sends it each case while a neighbour streams.
"""

import argparse
import gc
import http.client
import json
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import psutil
from smg_grpc_proto import vllm_engine_pb2
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from draftmesh.config.options import ServeOptions
from draftmesh.runtime import host
from draftmesh.tools.launcher import LocalMesh
from draftmesh.v1.gateway_pb2 import GenerateRequest

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from speculation import settle as wait_until_idle

from support.chat_templates import HARMONY_TEMPLATE

MAX_GAP_SECONDS, MAX_REFUSAL_SECONDS = 0.25, 2
SERVED, REFUSED, BUSY = "served", "refused", "status 429"
EITHER = "served, or refused in time"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
OBJECT = '{"a":"bcdefghijkl","m":1.5}'
SCORES = {"n": 128, "prompt_logprobs": 20, "max_tokens": 1}
MB = 1_000_000
# With the variable `slow`, the template's time grows as Gemma 4's does.
QUADRATIC = (
    "{% for a in messages if slow %}{% for b in messages if b.role %}{% endfor %}{% endfor %}"
)
# As in gpt-oss's template, each call looks through the later messages for a final answer.
LOOKING_AHEAD = (
    "{% set found = namespace() %}{% for a in messages %}{% if a.tool_calls %}"
    "{% for b in messages[loop.index:] %}{% if b.role == 'assistant' and 'tool_calls' not in b %}"
    "{% set found.answer = true %}{% endif %}{% endfor %}{% endif %}{% endfor %}"
)


def connect(mesh):
    url = urlsplit(mesh.url)
    return socket.create_connection((url.hostname, url.port), timeout=300)


def head(path, framing):
    return f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{framing}\r\n\r\n".encode()


def message(path, body):
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return head(path, f"Content-Length: {len(data)}") + data


def outcome(client, whole=True):
    """Reads a reply, or only its headers, and keeps none of it."""
    with http.client.HTTPResponse(client) as reply:
        reply.begin()
        failed = False
        while whole and (part := reply.read(1 << 20)):
            failed |= b'data: {"error"' in part or b"event: error" in part
    if reply.status == 200:
        return "failed in its stream" if failed else SERVED
    return REFUSED if reply.status in (400, 413) else f"status {reply.status}"


def exchange(data, mesh):
    with connect(mesh) as client:
        client.sendall(data)
        return outcome(client)


# Each of these builds a request, and gives the function that sends it. Only that is timed.


def post(path, body):
    return partial(exchange, message(path, body))


def chat(**fields):
    return post(CHAT, {"messages": HI, "max_tokens": 8, "stream": True} | fields)


def respond(**fields):
    return post("/v1/responses", {"input": HI, "max_output_tokens": 8, "stream": True} | fields)


def to_messages(**fields):
    return post("/v1/messages", {"messages": HI, "max_tokens": 8, "stream": True} | fields)


def wide_tools(count, field, **fields):
    """Each has a schema of a thousand objects."""
    parameters = {"anyOf": [json.loads(OBJECT)] * 1000}
    return [{"name": f"f{n}", field: parameters} | fields for n in range(count)]


def complete(**fields):
    return post(COMPLETIONS, {"max_tokens": 1} | fields)


def metadata(value, count):
    start = json.dumps({"messages": HI, "max_tokens": 1}).removesuffix("}")
    return post(CHAT, f'{start}, "metadata": [{",".join([value] * count)}]}}'.encode())


def over_grpc(method="Generate", **fields):
    return call(f"/draftmesh.v1.GatewayService/{method}", GenerateRequest(**fields))


def as_vllm(**fields):
    return call("/vllm.grpc.engine.VllmEngine/Generate", vllm_engine_pb2.GenerateRequest(**fields))


def call(method, request):
    data, any_size = request.SerializeToString(), [("grpc.max_receive_message_length", -1)]

    def send(mesh):
        with grpc.insecure_channel(mesh.address, any_size) as channel:
            try:
                for _ in channel.unary_stream(method)(data):
                    pass
            except grpc.RpcError as error:
                invalid = error.code() == grpc.StatusCode.INVALID_ARGUMENT
                return REFUSED if invalid else error.code().name
        return SERVED

    return send


def at_once(count, send_one):
    def send(mesh):
        with ThreadPoolExecutor(count) as threads:
            return " and ".join(sorted(set(threads.map(send_one, [mesh] * count))))

    return send


def in_time(send_one, mesh):
    """For a request that the gateway may serve or refuse."""
    started = time.perf_counter()
    result = send_one(mesh)
    if result in (REFUSED, BUSY) and time.perf_counter() - started > MAX_REFUSAL_SECONDS:
        return "refused late"
    return EITHER if result in (SERVED, REFUSED, BUSY) else result


def beside_long_chats(count, size):
    """Ordinary chats, each held no longer than a stream may be, while long ones are prepared."""
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "done"},
    ]
    turns = size // len(json.dumps(turn, separators=(",", ":")))
    long, ordinary = chat(messages=HI + turn * turns, max_tokens=1), chat(max_tokens=1)

    def send(mesh):
        results = set()

        def ask():
            time.sleep(0.1)
            started = time.perf_counter()
            if (result := ordinary(mesh)) != SERVED:
                results.add(f"an ordinary chat: {result}")
            elif (seconds := time.perf_counter() - started) > MAX_GAP_SECONDS:
                results.add(f"an ordinary chat took {seconds:.2f} s")

        with repeating(ask):
            results.add(at_once(count, partial(in_time, long))(mesh))
        return " and ".join(sorted(results))

    return send


def in_background(count, stream):
    """Each has a description of 8 MB, and runs on. A stream is dropped once it has begun."""
    shape = {"type": "json_schema", "name": "a", "description": "a" * 8 * MB}
    shape["schema"] = {"type": "string", "minLength": 20_000}
    body = {"input": HI, "background": True, "stream": stream, "text": {"format": shape}}
    data = message("/v1/responses", body)

    def send_one(mesh):
        with connect(mesh) as client:
            client.sendall(data)
            return outcome(client, whole=not stream)

    return lambda mesh: " and ".join(sorted({in_time(send_one, mesh) for _ in range(count)}))


def beside_uploads(count, sent_bytes):
    """An ordinary request, while others have sent a part of theirs and wait."""
    start, ordinary = head(CHAT, f"Content-Length: {32 * MB}") + b" " * sent_bytes, chat()

    def send(mesh):
        with ExitStack() as stack:
            for _ in range(count):
                with suppress(ConnectionError):  # the gateway may drop it
                    stack.enter_context(connect(mesh)).sendall(start)
            return ordinary(mesh)

    return send


def in_one_byte_chunks(size):
    body = json.dumps({"messages": HI, "max_tokens": 1}).ljust(size).encode()
    start = head(CHAT, "Transfer-Encoding: chunked")
    return partial(exchange, start + b"".join(b"1\r\n%c\r\n" % b for b in body) + b"0\r\n\r\n")


def pipelined_and_gone():
    """Is served once the gateway has no request open but the neighbour's."""
    data = message(CHAT, {"messages": HI, "ignore_eos": True, "stream": True})

    def send(mesh):
        with connect(mesh) as client:
            client.sendall(2 * data)
            client.recv(1)
        deadline = time.monotonic() + MAX_REFUSAL_SECONDS
        while open_requests(mesh) > 1:
            if time.monotonic() > deadline:
                return "still generating"
            time.sleep(0.02)
        return SERVED

    return send


def open_requests(mesh):
    connection = http.client.HTTPConnection(urlsplit(mesh.url).netloc)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    return next(float(x.split()[1]) for x in lines if x.startswith("draftmesh_open_requests"))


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


@dataclass
class Case:
    name: str
    expected: str
    build: object
    max_mb: int = 512  # of further memory
    mesh: str = "shared"  # cases that name the same one share it


CASES = [
    Case("the first grammar", SERVED, lambda: chat(structured_outputs={"regex": "[a-z]+"})),
    Case(
        "a choice of 2,001",
        SERVED,
        lambda: chat(structured_outputs={"choice": [*map(str, ids(2001))]}),
    ),
    Case("700 optional properties", SERVED, lambda: chat(structured_outputs=schema(700))),
    Case("1,000 patterns", SERVED, lambda: chat(structured_outputs=patterns(1000))),
    Case("12,000 properties", REFUSED, lambda: chat(structured_outputs=schema(12_000))),
    Case("a schema of 5 MB", REFUSED, lambda: chat(structured_outputs=patterns(100_000))),
    Case("30 MB of nested lists", REFUSED, lambda: metadata("[" * 15 + "]" * 15, MB)),
    Case("a million empty lists", SERVED, lambda: metadata("[]", MB)),
    Case("a million objects", SERVED, lambda: metadata(OBJECT, MB)),
    Case("500,000 unknown fields", SERVED, lambda: chat(**{f"x{n}": 1 for n in range(500_000)})),
    Case("400,000 messages", REFUSED, lambda: chat(messages=HI * 400_000)),
    Case(
        "400,000 messages, /tokenize",
        REFUSED,
        lambda: post("/tokenize", {"messages": HI * 400_000}),
    ),
    Case("400,000 messages, gRPC", REFUSED, lambda: over_grpc(messages=HI * 400_000)),
    Case("16,000 messages", REFUSED, lambda: chat(messages=HI * 16_000)),
    Case(
        "the same, a quadratic template",
        REFUSED,
        lambda: chat(messages=HI * 16_000, chat_template_kwargs={"slow": True}),
    ),
    Case("400,000 items, /v1/responses", REFUSED, lambda: respond(input=HI * 400_000)),
    Case("30,000 items, /v1/responses", REFUSED, lambda: respond(input=HI * 30_000)),
    Case(
        "28 MB of tools, /v1/responses",
        REFUSED,
        lambda: respond(tools=wide_tools(1000, "parameters", type="function")),
    ),
    Case("metadata, /v1/responses", REFUSED, lambda: respond(metadata={"a": ["b" * 9] * 600_000})),
    Case("400,000 messages, /v1/messages", REFUSED, lambda: to_messages(messages=HI * 400_000)),
    Case("a million blocks, /v1/messages", REFUSED, lambda: to_messages(messages=user([{}] * MB))),
    Case(
        "28 MB of tools, /v1/messages",
        REFUSED,
        lambda: to_messages(tools=wide_tools(1000, "input_schema")),
    ),
    Case("100,000 tools", REFUSED, lambda: chat(tools=tools(100_000))),
    Case("200,000 tool calls", REFUSED, lambda: chat(messages=calls(200_000))),
    Case("a million biases", REFUSED, lambda: chat(logit_bias=dict.fromkeys(range(MB), 1))),
    Case(
        "a million biases, gRPC",
        REFUSED,
        lambda: over_grpc(prompt="Hi", sampling={"logit_bias": dict.fromkeys(range(MB), 1)}),
    ),
    Case("a million bad token ids", REFUSED, lambda: chat(stop_token_ids=[2**40] * MB)),
    Case("a prompt of 1 MB", REFUSED, lambda: chat(messages=user("a b " * 250_000))),
    Case("a prompt of 30 MB", REFUSED, lambda: chat(messages=user("a" * 30 * MB))),
    Case("1 MB to /tokenize", SERVED, lambda: post("/tokenize", {"prompt": "a b " * 250_000})),
    Case(
        "a Content-Length of 1 TB",
        REFUSED,
        lambda: partial(exchange, head(CHAT, f"Content-Length: {10**12}")),
    ),
    Case(
        "n 128 with prompt_logprobs",
        SERVED,
        lambda: complete(prompt=ids(1000), **SCORES),
    ),
    Case("the same, gRPC", SERVED, lambda: over_grpc(prompt_token_ids=ids(1000), sampling=SCORES)),
    Case(
        "the same, unary gRPC",
        REFUSED,
        lambda: over_grpc("Complete", prompt_token_ids=ids(1000), sampling=SCORES),
    ),
    Case(
        "the same, unary gRPC, n 48",
        SERVED,
        lambda: over_grpc("Complete", prompt_token_ids=ids(1000), sampling=SCORES | {"n": 48}),
    ),
    Case(
        "the same, vLLM's gRPC",
        SERVED,
        lambda: as_vllm(tokenized={"input_ids": ids(1000)}, sampling_params=SCORES),
    ),
    Case(
        "the same, 8,000 tokens",
        REFUSED,
        lambda: complete(prompt=ids(8000), **SCORES),
    ),
    Case(
        "n 128 with logprobs",
        SERVED,
        lambda: chat(n=128, logprobs=True, top_logprobs=20, stream=False),
    ),
    Case(
        "a prediction for 512 prompts",
        SERVED,
        lambda: complete(prompt=["a"] * 512, prediction={"content": "a b " * 15_000}),
    ),
    Case("n 128 on 20,000 tokens", SERVED, lambda: complete(prompt=ids(20_000), n=128)),
    Case("2,048 prompts", SERVED, lambda: complete(prompt=[ids(16, n) for n in range(2048)])),
    # Two are parsed at a time, while all uploads are held.
    Case("8 times a million objects", SERVED, lambda: at_once(8, metadata(OBJECT, MB)), 768),
    Case("beside 1,088 uploads of a byte", SERVED, lambda: beside_uploads(1088, 1)),
    Case("beside 30 unfinished uploads", SERVED, lambda: beside_uploads(30, 31 * MB)),
    Case("100 KB in chunks of a byte", SERVED, lambda: in_one_byte_chunks(100_000)),
    Case("two pipelined, then gone", SERVED, pipelined_and_gone),
    Case(
        "n 63 with 64 draft tokens",
        SERVED,
        lambda: chat(n=63, draft_tokens=64, max_tokens=72, ignore_eos=True),
        mesh="self",
    ),
    Case(
        "beside 8 long Harmony chats", EITHER, lambda: beside_long_chats(8, 434_000), mesh="harmony"
    ),
    # Their responses outlast them.
    Case("200 background responses", EITHER, lambda: in_background(200, False), mesh="background"),
    Case("210 dropped streams", EITHER, lambda: in_background(210, True), mesh="dropped"),
]


@contextmanager
def repeating(work):
    """Calls `work` over and over on another thread, while the block runs."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def neighbour(mesh):
    """Gives the times at which a stream's parts arrive, from before the block until after it."""
    body = {"messages": HI, "ignore_eos": True, "stream": True, "temperature": 0, "draft_tokens": 0}
    with connect(mesh) as client:
        client.sendall(message(CHAT, body))
        reply, times = http.client.HTTPResponse(client), []
        reply.begin()

        def read():
            part = reply.read1()
            times.append(time.perf_counter() if part else float("inf"))  # it must outlast the case

        read()
        with repeating(read):
            yield times
            time.sleep(0.1)
        reply.close()


def memory_bytes(mesh):
    """Of all services. The gateway's preparers share its pages, which count once."""
    services = {name: psutil.Process(p.pid) for name, p in mesh.supervisor.processes.items()}
    gateway = services.pop("gateway")
    total = sum((info := each.memory_info()).rss - info.shared for each in services.values())
    for process in (gateway, *gateway.children(recursive=True)):
        with suppress(psutil.Error):  # it has just exited
            total += process.memory_full_info().pss
    return total


def measure(mesh, case):
    send, sizes = case.build(), [memory_bytes(mesh)]

    def sample():
        time.sleep(0.05)
        sizes.append(memory_bytes(mesh))

    with neighbour(mesh) as times, repeating(sample):
        started = time.perf_counter()
        result = send(mesh)
        seconds = time.perf_counter() - started
    gap, growth = max(b - a for a, b in pairwise(times)), max(sizes) - sizes[0]
    passed = result == case.expected and gap <= MAX_GAP_SECONDS and growth <= case.max_mb * MB
    passed &= result != REFUSED or seconds <= MAX_REFUSAL_SECONDS
    figures = f"{seconds:8.2f}{gap:8.3f}{growth / MB:8.0f}"
    print(f"{case.name:<34}{figures}  {result}{'' if passed else '  SHORT'}", flush=True)
    return passed


def write_model(tokenizer_from, folder, harmony):
    """A real vocabulary and next to no arithmetic, so a gap is not the model's own step."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_from)
    tokenizer.chat_template = QUADRATIC + tokenizer.chat_template
    if harmony:
        tokenizer.chat_template = LOOKING_AHEAD + HARMONY_TEMPLATE
        markers = ("start", "end", "channel", "constrain", "message", "call", "return")
        tokenizer.add_tokens([f"<|{marker}|>" for marker in markers], special_tokens=True)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=65_536,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def mesh_for(name, arguments):
    with tempfile.TemporaryDirectory() as folder:
        if name == "self":  # its drafting takes time only with real weights
            flags = {"model": arguments.tokenizer, "drafter": ("self",)}
        elif name == "harmony" or not arguments.model:
            flags = {"model": write_model(arguments.tokenizer, folder, name == "harmony")}
        else:
            flags = {"model": arguments.model}
        with LocalMesh(ServeOptions(port=0, http_port=0, **flags)) as mesh:
            gc.freeze()  # or a collection here, over all of transformers, would count as a gap
            chat()(mesh)  # the first request forks a preparer
            wait_until_idle()  # `self` loads its copy of the weights after the start
            yield mesh


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases that have one of these")
    parser.add_argument("--model", help="default: a generated one, of one small layer")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    cases = [case for case in CASES if any(w in case.name for w in arguments.words or [""])]
    if not cases:
        parser.error(f"no case has those words; the cases are: {'; '.join(c.name for c in CASES)}")
    host.allow_many_files()
    print(f"{'':<34}{'reply s':>8}{'gap s':>8}{'more MB':>8}")
    short = []
    for name, group in groupby(cases, lambda case: case.mesh):
        with mesh_for(name, arguments) as mesh:
            short += [case.name for case in group if not measure(mesh, case)]
    sys.exit(f"short of the bar: {'; '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()
