"""What drafting with no flags gains against `draft_tokens: 0`, and what it can cost."""

import argparse
import itertools
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from prediction import SOURCE

import draftmesh
from draftmesh.tools.bench.measure import measure, summarize
from draftmesh.tools.bench.prompts import read_prompts

PLAIN = {"draft_tokens": 0}
EDITS = [
    "Change the default capacity to 512.",
    "Change the default lifetime to 5.0.",
    "Rename the class to ExpiringCache.",
    "Rename the method clear to reset.",
]


def settle():
    """Waits for the mesh to be idle: the 4-bit copy loads after the start."""
    children = psutil.Process().children(recursive=True)
    used = itertools.pairwise(
        time.sleep(0.5) or sum(sum(each.cpu_times()[:2]) for each in children)
        for _ in itertools.count()
    )
    next(now for before, now in used if now - before < 0.05)


def compare(name, drafted, plain):
    assert [run.token_ids for run in drafted] == [run.token_ids for run in plain]
    ours, theirs = summarize(drafted), summarize(plain)
    speeds = [each["decode_tokens_per_s"] for each in (ours, theirs)]
    stages = ("draft_wait", "plan", "execute", "commit", "head")
    print(
        f"{name}: {speeds[0]:.1f} tokens/s and {speeds[1]:.1f} plain, {speeds[0] / speeds[1]:.2f} "
        f"times; {ours['tokens_per_step']:.2f} tokens a step; in ms a step: "
        + ", ".join(f"{stage} {ours[f'{stage}_ms_per_step']:.1f}" for stage in stages),
        flush=True,
    )


def in_turns(client, prompts, **sampling):
    """Each prompt is new to the drafts, and a plain answer teaches them nothing."""
    sampling = {"temperature": 0, "seed": 0} | sampling
    pairs = [[measure(client, p, **sampling, **its) for its in ({}, PLAIN)] for p in prompts]
    return [list(runs) for runs in zip(*pairs, strict=True)]


def one_stream(client, prompts, arguments):
    sampling = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    compare("one stream", *in_turns(client, prompts[: arguments.count], **sampling))


def agent(client, prompts, arguments):
    """Turn after turn, the model is shown a file as a tool gave it, and writes it back changed."""
    system = "You edit files. Reply with the whole changed file and nothing else."
    chat, drafted, plain = [{"role": "system", "content": system}], [], []
    for edit in EDITS[: arguments.count]:
        result = f"read_file('cache.py') gave:\n```python\n{SOURCE}```\n\n{edit}"
        chat.append({"role": "user", "content": result})
        [one], [other] = in_turns(client, [chat], max_tokens=arguments.max_tokens)
        chat.append({"role": "assistant", "content": client.detokenize(one.token_ids)})
        drafted, plain = [*drafted, one], [*plain, other]
    compare("an agent's loop", drafted, plain)


def seconds_of(client, prompts, settings, **sampling):
    """For each of the settings, in the order A B B A, with nothing cached."""
    totals = [0.0, 0.0]
    for which in (0, 1, 1, 0):
        own = {"temperature": 0, "cache_salt": str(random.random()), **settings[which], **sampling}
        started = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as threads:
            list(threads.map(lambda prompt, own=own: measure(client, prompt, **own), prompts))
        totals[which] += time.perf_counter() - started
    return totals


def streams(client, prompts, arguments):
    short = sorted(prompts, key=len)
    for count in arguments.streams:
        its = [prompt[-24:] for prompt in short[:count]]
        drafted, plain = seconds_of(client, its, ({}, PLAIN), max_tokens=32, ignore_eos=True)
        print(f"{count} streams: {plain / drafted:.2f} times plain", flush=True)


def whole(client, prompts, arguments):
    prompt = next(prompt for prompt in prompts if len(prompt) > 600)
    drafted, plain = seconds_of(client, [prompt], ({}, PLAIN), max_tokens=8)
    print(f"a prompt of {len(prompt)} and 8 tokens: {plain / drafted:.2f} times plain", flush=True)


def gaps(client, prompts, arguments):
    long = list(itertools.islice(itertools.chain(*prompts), 3000))
    stream = client.generate(prompts[0], max_tokens=2000, ignore_eos=True, **PLAIN)

    def next_gaps():
        times = (time.perf_counter() for _ in stream)
        return (after - before for before, after in itertools.pairwise(times))

    alone = statistics.median(itertools.islice(next_gaps(), 20))
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(measure, client, long, max_tokens=1, cache_salt="long")
        beside = list(itertools.takewhile(lambda _: not other.done(), next_gaps()))
    stream.close()
    print(
        f"gaps beside a prompt of {len(long)}: {statistics.median(beside) / alone:.1f} times, "
        f"and {max(beside) / alone:.1f} at most",
        flush=True,
    )


def bad_drafters(arguments, conversations):
    pause, prompts = [0.0, 0.0], [each.messages for each in conversations[: arguments.count]]
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/drafter"
        serving = (lambda tokens, count: time.sleep(random.uniform(*pause)), address)
        threading.Thread(target=draftmesh.serve_drafter, args=serving, daemon=True).start()
        for name, pause[:] in {
            "useless": (0, 0.03),
            "slow": (0.2, 0.2),
            "frozen": (1e5, 1e5),
        }.items():
            with draftmesh.serve(arguments.model, drafter=f"grpc:{address}") as client:
                runs = in_turns(client, prompts, max_tokens=arguments.max_tokens, ignore_eos=True)
                compare(f"a {name} drafter", *runs)


SECTIONS = {each.__name__: each for each in (one_stream, agent, streams, whole, gaps)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="Spec-Bench's questions")
    parser.add_argument("--only", nargs="+", choices=[*SECTIONS, "bad_drafters"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", nargs="+", default=[], help="as for `serve`")
    parser.add_argument("--count", type=int, default=12, help="of prompts")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 16, 64])
    arguments = parser.parse_args()
    conversations, names = read_prompts(arguments.prompts), arguments.only or [*SECTIONS]
    if sections := [SECTIONS[name] for name in names if name in SECTIONS]:
        with draftmesh.serve(arguments.model, drafter=arguments.drafter) as client:
            prompts = [client.tokenize(each.messages) for each in conversations]
            settle()
            for section in sections:
                section(client, prompts, arguments)
    if "bad_drafters" in (arguments.only or ["bad_drafters"]):
        bad_drafters(arguments, conversations)


if __name__ == "__main__":
    main()
