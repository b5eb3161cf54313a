"""The gateway's CPU time for each token that it streams, at both frontends."""

import argparse
import asyncio
import json
import tempfile
import time
from urllib.parse import urlsplit

import psutil
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from draftmesh import AsyncClient
from draftmesh.config.options import ServeOptions
from draftmesh.tools.launcher import LocalMesh


async def over_grpc(mesh, requests):
    async def stream(client, prompt, **options):
        return [len(r.token_ids) async for r in client.generate(prompt, **options)]

    async with AsyncClient(mesh.address) as client:
        streams = await asyncio.gather(*(stream(client, **request) for request in requests))
    return sum(map(len, streams))


async def over_http(mesh, requests):
    async def stream(request):
        url, body = urlsplit(mesh.url), json.dumps(request | {"stream": True})
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        answer = await reader.read()
        writer.close()
        assert answer.count(b'"finish_reason":"length"') == 1, answer[:500]
        return answer.count(b'data: {"')

    return sum(await asyncio.gather(*map(stream, requests)))


def report(model, arguments, tokens_each):
    requests = [
        {"prompt": [200 + n], "seed": n, "max_tokens": tokens_each, "ignore_eos": True}
        for n in range(arguments.streams)
    ]
    tokens = arguments.streams * tokens_each
    options = ServeOptions(model=model, max_num_seqs=arguments.streams, port=0, http_port=0)
    with LocalMesh(options) as mesh:
        gateway = psutil.Process(mesh.supervisor.processes["gateway"].pid)
        for name, frontend in (("gRPC", over_grpc), ("HTTP", over_http)):
            started, before = time.perf_counter(), sum(gateway.cpu_times()[:2])
            messages = asyncio.run(frontend(mesh, requests))
            elapsed, cpu = time.perf_counter() - started, sum(gateway.cpu_times()[:2]) - before
            print(
                f"  {name}: {cpu / tokens * 1e6:4.0f} µs of CPU a token, {tokens / elapsed:5.0f} "
                f"tokens/s, {tokens / messages:.1f} a message, {cpu / elapsed:.0%} of a core",
                flush=True,
            )


def write_fast_model(tokenizer_from, folder):
    """Next to no arithmetic, so that tokens come at about the rate that a GPU gives."""
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.5,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_from).save_pretrained(folder)
    GenerationConfig(do_sample=False).save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_fast_model(arguments.model, folder)
        print("a generated model of one small layer")
        report(folder, arguments, 256)
    print(arguments.model)
    report(arguments.model, arguments, 96)


if __name__ == "__main__":
    main()
