"""Costly requests, over bare sockets so that the client costs little.

Each builder gives the function that sends its request to a mesh. Only that is timed.
"""

import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import grpc
from smg_grpc_proto import vllm_engine_pb2

from benchmarks.shared.servers import totals
from draftmesh.v1.gateway_pb2 import GenerateRequest

MAX_GAP_SECONDS, MAX_REFUSAL_SECONDS = 0.25, 2
SERVED, REFUSED, BUSY = "served", "refused", "status 429"
EITHER = "served, or refused in time"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
MB = 1_000_000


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


def post(path, body):
    return partial(exchange, message(path, body))


def chat(**fields):
    return post(CHAT, {"messages": HI, "max_tokens": 8, "stream": True} | fields)


def respond(**fields):
    return post("/v1/responses", {"input": HI, "max_output_tokens": 8, "stream": True} | fields)


def to_messages(**fields):
    return post("/v1/messages", {"messages": HI, "max_tokens": 8, "stream": True} | fields)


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
    if result in (REFUSED, BUSY) and (took := time.perf_counter() - started) > MAX_REFUSAL_SECONDS:
        return f"refused after {took:.1f} s"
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
        while totals(mesh.url, "draftmesh_open_requests")[""] > 1:
            if time.monotonic() > deadline:
                return "still generating"
            time.sleep(0.02)
        return SERVED

    return send
