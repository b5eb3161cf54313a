"""The gateway's CPU time for each token that it streams, at both frontends."""

import asyncio
import json
import tempfile
import time
from functools import partial
from urllib.parse import urlsplit

import draftmesh
from benchmarks.shared.arguments import SMALL_MODEL
from benchmarks.shared.fast_model import write_fast_model
from benchmarks.shared.servers import services
from benchmarks.shared.tables import show


def add_arguments(parser):
    parser.add("--model", SMALL_MODEL)
    parser.add("--streams", 64)


async def over_grpc(client, request):
    """Gives the count of messages."""
    return len([response async for response in client.generate(**request)])


async def over_http(url, request):
    """Parses nothing, since the client shares the gateway's cores."""
    url, body = urlsplit(url), json.dumps(request | {"stream": True})
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close"
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    answer = await reader.read()
    writer.close()
    assert answer.count(b'"finish_reason":"length"') == 1, answer[:500]
    return answer.count(b'data: {"')


def rows(model, streams, tokens_each, **fields):
    async def ask_all(name):
        shared = {"max_tokens": tokens_each, "ignore_eos": True} | fields
        requests = ({"prompt": [200 + n], "seed": n} | shared for n in range(streams))
        async with draftmesh.AsyncClient(mesh.address) as client:
            ask = partial(over_grpc, client) if name == "gRPC" else partial(over_http, mesh.url)
            return sum(await asyncio.gather(*map(ask, requests)))

    with draftmesh.serve(model, max_num_seqs=streams) as mesh:
        gateway, tokens = services()["gateway"], streams * tokens_each
        for name in ("gRPC", "HTTP"):
            started, before = time.perf_counter(), sum(gateway.cpu_times()[:2])
            messages = asyncio.run(ask_all(name))
            elapsed, cpu = time.perf_counter() - started, sum(gateway.cpu_times()[:2]) - before
            yield {
                "frontend": name,
                "µs of CPU a token": round(1e6 * cpu / tokens),
                "tokens/s": round(tokens / elapsed),
                "tokens a message": tokens / messages,
                "cores": cpu / elapsed,
            }


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        write_fast_model(folder, options.model, vocab_size=2048, initializer_range=0.5)
        show(
            "A model with next to no arithmetic", rows(folder, options.streams, 256, temperature=0)
        )
    show(options.model, rows(options.model, options.streams, 96))
