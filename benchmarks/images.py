"""The first token of a question about a photograph, beside llama-server on the same GGUF files,
and the pauses of a stream whose neighbour sends the photograph or a long text."""

import itertools
import statistics
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from io import BytesIO
from pathlib import Path

from PIL import Image

from benchmarks.shared.servers import DRAFTMESH, HOST, free_port, mesh_process, running, untimed
from benchmarks.shared.tables import show
from draftmesh import DraftmeshError
from draftmesh.runtime import host

QUESTION = "What is in this photograph?"
SECTIONS = ("first-token", "neighbour")
_qualities = itertools.count(95, -1)


def add_arguments(parser):
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("mmproj", help="its encoder's")
    parser.add_argument("photograph", type=Path)
    parser.add("--llama-server", "llama-server", "the program")
    parser.add("--flash-attn", ["on", "off"], "its settings to try")
    parser.add("--count", 3, "questions for each server")
    parser.add("--work-dir", Path("build/images"), "for the servers' logs")
    parser.add_sections(SECTIONS)


def run(options):
    serve = [*DRAFTMESH, "serve", options.model, "--mmproj", options.mmproj]
    with mesh_process(serve, options.work_dir / "draftmesh.log") as mesh:
        mesh.warm_up()
        if "first-token" in options.only:
            show("The first token", _first_tokens(options, mesh))
        if "neighbour" in options.only:
            show("A neighbour's pauses", _pauses(options, mesh.client))


def _question(photograph):
    """Each is compressed differently, so that no server has its pixels in a cache."""
    Image.open(photograph).convert("RGB").save(file := BytesIO(), "JPEG", quality=next(_qualities))
    image = {"url": f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def _first_tokens(options, mesh):
    with ExitStack() as stack:
        urls = {"draftmesh": mesh.url}
        for flash in options.flash_attn:
            port = free_port()
            command = [options.llama_server, "--model", options.model, "--mmproj", options.mmproj]
            command += ["--host", HOST, "--port", port, "--threads", host.cores(), "--parallel", 1]
            command += ["--flash-attn", flash, "--cache-ram", 0, "--n-gpu-layers", 0, "--no-warmup"]
            stack.enter_context(running(command, options.work_dir / f"llama-{flash}.log", port))
            urls[f"llama-server -fa {flash}"] = f"http://{HOST}:{port}"
        seconds, tokens = {name: [] for name in urls}, {}
        for number in range(options.count):
            body = {"messages": _question(options.photograph), "max_tokens": 1, "temperature": 0}
            for name in [*urls][:: -1 if number % 2 else 1]:
                started = time.monotonic()
                reply = untimed.post(f"{urls[name]}/v1/chat/completions", json=body, timeout=None)
                seconds[name].append(time.monotonic() - started)
                if not reply.is_success:
                    raise DraftmeshError(f"{name} refused the question: {reply.text}")
                tokens[name] = reply.json()["usage"]["prompt_tokens"]
    ours = statistics.median(seconds["draftmesh"])
    for name, median in zip(seconds, map(statistics.median, seconds.values()), strict=True):
        times = median / ours
        yield {
            "server": name,
            "prompt tokens": tokens[name],
            "seconds": median,
            "times ours": times,
        }


def _pauses(options, client):
    text = [{"role": "user", "content": " ".join(map(str, range(300)))}]
    for name, prompt in {
        "a long text": text,
        "a photograph": _question(options.photograph),
    }.items():
        stream = client.generate("Once upon a time", ignore_eos=True, seed=0, draft_tokens=0)
        with closing(stream), ThreadPoolExecutor(1) as thread:
            next(itertools.islice(stream, 20, None))
            asked, times = thread.submit(client.complete, prompt, max_tokens=1), []
            for _ in itertools.takewhile(lambda _, asked=asked: not asked.done(), stream):
                times.append(time.monotonic())
            asked.result()
        gaps = [1000 * (after - before) for before, after in itertools.pairwise(times)]
        yield {
            "the neighbour sends": name,
            "its first token, s": times[-1] - times[0],
            "median pause, ms": statistics.median(gaps),
            "longest, ms": max(gaps),
        }
