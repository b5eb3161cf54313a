"""What each feature and each interface costs one stream, against a greedy chat over HTTP.

A whole request is timed, with its prompt cached. Drafted turns have a tenant each, so that none
drafts from another's answer.
"""

import json
import re
import secrets
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.shared.arguments import MODEL
from benchmarks.shared.servers import DRAFTMESH, mesh_process, untimed
from benchmarks.shared.tables import show
from benchmarks.shared.turns import say, wait_until_idle
from draftmesh.tools.bench.prompts import read_prompts

_STEP = {"type": "object", "properties": {"title": {"type": "string"}, "why": {"type": "string"}}}
_STEPS = {"type": "array", "items": _STEP | {"required": ["title", "why"]}, "minItems": 8}
_SAMPLED = {"temperature": 0.8, "seed": 1}
_FEATURES = {
    "greedy": {},
    "unstreamed": {"stream": False, "stream_options": None},
    "temperature 0.8": _SAMPLED,
    "top_p and top_k": _SAMPLED | {"top_p": 0.9, "top_k": 40},
    "top_p": _SAMPLED | {"top_p": 0.95},
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5},
    "20 logprobs": {"logprobs": True, "top_logprobs": 20},
    "stop strings": {"stop": ["\n\n\n\n", "THE END"]},
    "a JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _STEPS}}
    },
    "n = 4": _SAMPLED | {"n": 4},
}
_COUNT = re.compile(r'"(?:completion|output)_tokens": ?(\d+)')
_SHORT_WORDS, _BATCH_LINES = 60, 16


def add_arguments(parser):
    parser.add_prompts(2)
    parser.add("--model", MODEL, "any checkpoint with a chat template, or a GGUF file")
    parser.add("--long-words", 1500, "of the one long prompt")
    parser.add("--max-tokens", 48, "of an answer")


def _post(mesh, route, body):
    """The tokens of the answer."""
    response = untimed.post(f"{mesh.url}/v1/{route}", json=body, timeout=None).raise_for_status()
    return int(_COUNT.findall(response.text)[-1])


def _chat(mesh, feature, messages, **fields):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return _post(mesh, "chat/completions", {"messages": messages} | streamed | fields | feature)


def _responses(mesh, messages, max_tokens, **fields):
    body = {"input": messages, "max_output_tokens": max_tokens, "stream": True}
    return _post(mesh, "responses", body | fields)


def _messages(mesh, messages, **fields):
    return _post(mesh, "messages", {"messages": messages, "stream": True} | fields)


def _grpc(mesh, messages, **fields):
    *_, last = mesh.client.generate(messages, **fields)
    return last.usage.completion_tokens


def _rates(mesh, texts, max_tokens, drafted):
    cases = {name: partial(_chat, mesh, fields) for name, fields in _FEATURES.items()}
    for name, ask in {"Responses": _responses, "Messages": _messages, "gRPC": _grpc}.items():
        cases[name] = partial(ask, mesh)
    tokens, seconds = defaultdict(int), defaultdict(float)
    for number, text in enumerate(texts):
        messages = [{"role": "user", "content": text}]
        for name, ask in reversed(cases.items()) if number % 2 else cases.items():
            fields = {"cache_salt": secrets.token_hex()} if drafted else {"draft_tokens": 0}
            ask(messages, temperature=0, max_tokens=1, **fields)
            wait_until_idle()
            started = time.perf_counter()
            tokens[name] += ask(messages, temperature=0, max_tokens=max_tokens, **fields)
            seconds[name] += time.perf_counter() - started
        say(f"{number + 1}/{len(texts)}")
    return {name: tokens[name] / seconds[name] for name in cases}


def _batch_rate(mesh, texts, max_tokens, folder):
    """From the command to its end, prefill included."""
    given, results = folder / "requests.jsonl", folder / "results.jsonl"
    with given.open("w") as file:
        for number, text in enumerate(texts):
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
            body |= {"temperature": 0, "cache_salt": "run-batch"}  # so that no prompt is cached
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)
    command = [*DRAFTMESH, "run-batch", "-i", given, "-o", results, "--base-url", f"{mesh.url}/v1"]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return sum(map(int, _COUNT.findall(results.read_text()))) / (time.perf_counter() - started)


def run(options):
    texts = [each.to_send(chat=False) for each in read_prompts(options.prompts)]
    short = [text for text in texts if len(text.split()) <= _SHORT_WORDS]
    long = " ".join(" ".join(texts).split()[: options.long_words]) + "\n\nSummarize all that."
    with (
        tempfile.TemporaryDirectory() as folder,
        mesh_process([*DRAFTMESH, "serve", options.model], Path(folder, "log")) as mesh,
    ):
        mesh.warm_up()
        chosen, max_tokens = short[: options.count], options.max_tokens
        columns = {
            "drafted": _rates(mesh, chosen, max_tokens, drafted=True),
            "plain": _rates(mesh, chosen, max_tokens, drafted=False),
            "plain, a long prompt": _rates(mesh, [long], max_tokens, drafted=False),
        }
        batch = _batch_rate(mesh, short[:_BATCH_LINES], max_tokens, Path(folder))
    rows = [
        {"case": case} | {name: rates[case] / rates["greedy"] for name, rates in columns.items()}
        for case in columns["plain"]
    ]
    rows[0] = {"case": "greedy, tokens/s"} | {name: r["greedy"] for name, r in columns.items()}
    rows.append({"case": "run-batch", "drafted": batch / columns["drafted"]["greedy"]})
    show("Tokens/s, times those of a greedy chat", rows)
