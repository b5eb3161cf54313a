"""What drafting gains against `draft_tokens: 0` on the same mesh, and what it can cost."""

import itertools
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import draftmesh
from benchmarks.shared.arguments import MODEL
from benchmarks.shared.servers import tokenized
from benchmarks.shared.tables import show, show_figures, speed_rows
from benchmarks.shared.turns import (
    alternating,
    asking,
    require_equal,
    stage_ms,
    take_turns,
    together,
    uncached,
    wait_until_idle,
)
from draftmesh.tools.bench.prompts import read_prompts

SOURCE = Path(__file__).with_name("speculation_file.txt").read_text()
EDITS = [
    "Change the default capacity to 512.",
    "Change the default lifetime to 5.0.",
    "Rename the class to ExpiringCache.",
    "Rename the method clear to reset.",
]
BAD_DRAFTERS = {"useless": (0, 0.03), "slow": (0.2, 0.2), "frozen": (1e5, 1e5)}  # seconds a call


def add_arguments(parser):
    parser.add_prompts(12)
    parser.add_sections([*SECTIONS, "bad_drafters"])
    parser.add("--model", MODEL)
    parser.add("--drafter", [], "as for `serve`")
    parser.add("--max-tokens", 96)
    parser.add("--temperature", 0.0)
    parser.add("--streams", [4, 16, 64])


def pair(client, **fields):
    """The drafted one is first, so that each prompt is new to it."""
    return {"drafted": asking(client, **fields), "plain": asking(client, draft_tokens=0, **fields)}


def compare(title, runs):
    require_equal(*runs.values())
    stages = dict.fromkeys(s for its in runs.values() for run in its for s in run.stage_seconds)
    rows = speed_rows(runs, "plain")
    show(title, (r | {f"{s}, ms": stage_ms(runs[r["setting"]], s) for s in stages} for r in rows))


def one_stream(client, prompts, options, title="One stream", **fields):
    engine = pair(client, temperature=options.temperature, seed=0, **fields)
    *_, runs = take_turns([engine], prompts[: options.count], options.max_tokens)
    compare(title, runs)


def agent(client, prompts, options):
    """Turn after turn, the model is shown a file as a tool gave it, and writes it back changed."""
    system = "You edit files. Reply with the whole changed file and nothing else."
    chat, edits = [{"role": "system", "content": system}], EDITS[: options.count]
    turns = take_turns([pair(client)], [chat] * len(edits), options.max_tokens)
    for edit in edits:
        result = f"read_file('cache.py') gave:\n```python\n{SOURCE}```\n\n{edit}"
        chat.append({"role": "user", "content": result})
        runs = next(turns)
        chat.append({"role": "assistant", "content": client.detokenize(runs["plain"][-1].answer)})
    compare("An agent's loop", runs)


def prediction(client, prompts, options):
    """The model rewrites a file with a small edit, and the file is its own prediction."""
    task = (
        "Change the default capacity from 128 to 512. Reply with the whole file and nothing else."
    )
    chat = [{"role": "user", "content": f"```python\n{SOURCE}```\n\n{task}"}]
    settings = pair(client) | {"with a prediction": asking(client, prediction=SOURCE)}
    runs = alternating({name: uncached(each) for name, each in settings.items()}, [chat], 400)
    compare(f"Rewriting a file of {len(client.tokenize(SOURCE))} tokens", runs)
    assert "capacity=512" in client.detokenize(runs["plain"][0].answer), "the model made no edit"


def whole_requests(client, batch, max_tokens, **fields):
    """Twice each, with nothing cached."""
    settings = {name: together(uncached(each)) for name, each in pair(client, **fields).items()}
    return alternating(settings, [batch] * 2, max_tokens)


def streams(client, prompts, options):
    short = [prompt[-24:] for prompt in sorted(prompts, key=len)]
    for count in options.streams:
        compare(f"{count} streams", whole_requests(client, short[:count], 32, ignore_eos=True))


def whole(client, prompts, options):
    prompt = next((prompt for prompt in prompts if len(prompt) > 600), max(prompts, key=len))
    compare(f"A prompt of {len(prompt)} and 8 tokens", whole_requests(client, [prompt], 8))


def gaps(client, prompts, options):
    long = list(itertools.islice(itertools.chain(*prompts), 3000))
    stream = client.generate(prompts[0], max_tokens=2000, ignore_eos=True, draft_tokens=0)

    def next_gaps():
        times = (time.perf_counter() for _ in stream)
        return (after - before for before, after in itertools.pairwise(times))

    alone = statistics.median(itertools.islice(next_gaps(), 20))
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(uncached(asking(client)), long, 1)
        beside = list(itertools.takewhile(lambda _: not other.done(), next_gaps()))
    stream.close()
    figures = {"the median": statistics.median(beside) / alone, "the longest": max(beside) / alone}
    show_figures(f"A stream's gaps beside a prompt of {len(long)}, in times its own", figures)


def bad_drafter(name, conversations, options):
    def propose(tokens, count):
        time.sleep(random.uniform(*BAD_DRAFTERS[name]))

    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/drafter"
        threading.Thread(
            target=draftmesh.serve_drafter, args=(propose, address), daemon=True
        ).start()
        with draftmesh.serve(options.model, drafter=f"grpc:{address}") as client:
            prompts = tokenized(client, conversations)
            one_stream(client, prompts, options, f"A {name} drafter", ignore_eos=True)


SECTIONS = {each.__name__: each for each in (one_stream, agent, prediction, streams, whole, gaps)}


def run(options):
    conversations = read_prompts(options.prompts)
    if sections := [SECTIONS[name] for name in options.only if name in SECTIONS]:
        with draftmesh.serve(options.model, drafter=options.drafter) as client:
            prompts = tokenized(client, conversations)
            client.complete("Hello", max_tokens=3)  # has a drafter begin to load
            for section in sections:
                wait_until_idle()
                section(client, prompts, options)
    if "bad_drafters" in options.only:
        for name in BAD_DRAFTERS:
            bad_drafter(name, conversations, options)
