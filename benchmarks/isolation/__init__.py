"""What one costly request does to another client's stream. Sends each case to a mesh on loopback
while a neighbour streams, and fails if one breaks the bounds of docs/reliability.md."""

import gc
import http.client
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

import draftmesh
from benchmarks.isolation import cases, requests
from benchmarks.isolation.requests import EITHER, HI, MB, REFUSED, SERVED, repeating
from benchmarks.shared.arguments import SMALL_MODEL
from benchmarks.shared.fast_model import write_fast_model
from benchmarks.shared.servers import services
from benchmarks.shared.tables import show
from benchmarks.shared.turns import wait_until_idle
from draftmesh.runtime import host
from support.chat_templates import HARMONY_TEMPLATE

MAX_MORE_MB = 512
LARGER_MB = {"8 times a million objects": 768}  # two are parsed at a time, and all are held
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
HARMONY_MARKERS = ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>")
# Each row is a mesh: its kind, and its cases by what must become of them.
MESHES = [
    ("fast", {SERVED: cases.TO_SERVE, REFUSED: cases.TO_REFUSE}),
    ("self", {SERVED: cases.WITH_SELF}),
    ("harmony", {EITHER: cases.WITH_HARMONY}),
    ("fast", {EITHER: cases.BACKGROUND}),  # these responses outlast their case
    ("fast", {EITHER: cases.DROPPED}),
]


def add_arguments(parser):
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add("--model", help="in place of the generated one, of one small layer")
    parser.add("--tokenizer", SMALL_MODEL, "the generated model's; `self` drafts for this model")


@contextmanager
def serving(kind, options):
    with tempfile.TemporaryDirectory() as folder:
        model, flags = options.model, {}
        if kind == "self":  # its drafting takes time only with real weights
            model, flags = options.tokenizer, {"drafter": "self"}
        elif kind == "harmony" or not model:
            markers = HARMONY_MARKERS if kind == "harmony" else ()
            model = write_fast_model(
                folder, options.tokenizer, markers, max_position_embeddings=65_536
            )
            own = Path(folder, "chat_template.jinja").read_text()
            template = LOOKING_AHEAD + HARMONY_TEMPLATE if kind == "harmony" else QUADRATIC + own
            flags = {"chat_template": template}
        with draftmesh.serve(model, **flags) as mesh:
            gc.freeze()  # or a collection here, over all of transformers, would count as a gap
            requests.chat()(mesh)  # the first request starts a preparer
            wait_until_idle()
            yield mesh


@contextmanager
def neighbour(mesh):
    """Gives the times at which a stream's parts arrive, from before the block until after it."""
    body = {"messages": HI, "ignore_eos": True, "stream": True, "temperature": 0, "draft_tokens": 0}
    with requests.connect(mesh) as client:
        client.sendall(requests.message(requests.CHAT, body))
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


def memory_bytes(processes):
    """Of all services. The gateway's preparers share its pages, which count once."""
    gateway, others = processes["gateway"], [p for n, p in processes.items() if n != "gateway"]
    total = sum((info := each.memory_info()).rss - info.shared for each in others)
    for process in (gateway, *gateway.children(recursive=True)):
        with suppress(psutil.Error):  # it has just exited
            total += process.memory_full_info().pss
    return total


def measure(mesh, name, send, expected):
    processes = services()
    sizes = [memory_bytes(processes)]

    def sample():
        time.sleep(0.05)
        sizes.append(memory_bytes(processes))

    with neighbour(mesh) as times, repeating(sample):
        started = time.perf_counter()
        result = send(mesh)
        seconds = time.perf_counter() - started
    gap, more_mb = max(b - a for a, b in pairwise(times)), (max(sizes) - sizes[0]) // MB
    held = result == expected and gap <= requests.MAX_GAP_SECONDS
    held &= more_mb <= LARGER_MB.get(name, MAX_MORE_MB)
    held &= result != REFUSED or seconds <= requests.MAX_REFUSAL_SECONDS
    figures = {"reply, s": seconds, "gap, s": f"{gap:.3f}", "more MB": more_mb, "result": result}
    return {"case": name} | figures | {"in bounds": "yes" if held else "NO"}


def rows(options):
    for kind, groups in MESHES:
        chosen = [
            (name, build, expected)
            for expected, group in groups.items()
            for name, build in group.items()
            if any(word in name for word in options.words or [""])
        ]
        if chosen:
            with serving(kind, options) as mesh:
                for name, build, expected in chosen:
                    yield measure(mesh, name, build(), expected)


def run(options):
    names = [name for _, groups in MESHES for group in groups.values() for name in group]
    if unknown := [word for word in options.words if not any(word in name for name in names)]:
        sys.exit(f"no case has {unknown[0]!r} in its name; the cases are: {'; '.join(names)}")
    host.allow_many_files()
    shown = show("Isolation", rows(options))
    if failed := [row["case"] for row in shown if row["in bounds"] == "NO"]:
        sys.exit(f"out of bounds: {'; '.join(failed)}")
