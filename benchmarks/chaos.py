"""Real processes under faults, a long run and overload. It fails if a fault loses or changes an
answer, or if memory leaks. docs/reliability.md explains."""

import asyncio
import logging
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import grpc
import psutil

from benchmarks.shared.tables import show, show_figures
from benchmarks.shared.turns import timed
from draftmesh import AsyncClient
from support import checkpoints
from support.meshes import collect_n, eventually, start_mesh

STREAMS, FAULTS, REQUESTS, WARM_UP = 1000, 40, 10_000, 2000
LEAK = 0.05  # growth of a service's memory that counts as one


def add_arguments(parser):
    parser.add_sections(SECTIONS)


def make_request(number):
    rng, stem = random.Random(number), random.Random(number % 7).choices(range(3, 300), k=80)
    extras = [{}, {"n": 2}, {"prompt_logprobs": 0}, {"frequency_penalty": 1, "top_p": 0.9}]
    extras += [{"temperature": 0}, {"structured_output": {"regex": f"[a-z]{{{number % 90 + 9}}}"}}]
    return rng.choice(extras) | {
        "prompt": stem[: rng.randrange(80)] + rng.choices(range(3, 300), k=rng.randint(1, 60)),
        "max_tokens": rng.randint(20, 110),
        "seed": number,
        "logprobs": 1,
        "ignore_eos": True,
    }


async def ask(client, counts, **request):
    """A request is sent again only if no verifier was there to start it."""
    while True:
        try:
            return collect_n([r async for r in client.generate(timeout=600, **request)])
        except grpc.RpcError as error:
            if "no verifier is ready" not in error.details():
                return error.details()
            counts["refused before starting, and sent again"] += 1
            await asyncio.sleep(1)


async def ask_all(mesh, requests, streams, counts, go_on=lambda: False):
    """Goes through the requests again for as long as `go_on` says."""
    results, numbers = [], iter(range(10**9))

    async def keep_asking(client):
        while (number := next(numbers)) < len(requests) or go_on():
            index = number % len(requests)
            salt = str(number // len(requests))
            results.append((index, await ask(client, counts, cache_salt=salt, **requests[index])))

    async with AsyncClient(mesh.address) as client:
        await asyncio.gather(*(keep_asking(client) for _ in range(streams)))
    return results


def answer_all(mesh, requests, streams):
    results = asyncio.run(ask_all(mesh, requests, streams, Counter()))
    assert not any(isinstance(answers, str) for _, answers in results)
    return dict(results)


async def disturb(mesh, counts):
    rng = random.Random(0)
    names = [name for name in mesh.processes if name != "gateway"]
    for name in rng.sample(names * 6, FAULTS):
        await asyncio.sleep(rng.uniform(2, 6))
        await asyncio.to_thread(eventually, lambda name=name: mesh.serves(name), 120)
        victim, fault = mesh.processes[name], rng.choice(["kills", "kills", "freezes"])
        victim.send_signal(signal.SIGKILL if fault == "kills" else signal.SIGSTOP)
        thaw = rng.choice([0.5, 3, 60])  # unnoticed, failed over, or killed as hung
        asyncio.get_running_loop().call_later(thaw, victim.send_signal, signal.SIGCONT)
        counts[fault] += 1


def faults(target, draft):
    requests, counts = [*map(make_request, range(STREAMS))], Counter()
    with start_mesh(target, "--drafter=none", "--no-enable-prefix-caching") as mesh:
        expected = answer_all(mesh, requests, 16)

    async def disturbed(mesh):
        disturbing = asyncio.create_task(disturb(mesh, counts))
        results = await ask_all(mesh, requests, 32, counts, lambda: not disturbing.done())
        await disturbing
        return results

    flags = [f"--drafter=model:{draft}", "--drafter=ngram", "--draft-tokens=3", "--threads=1"]
    flags += ["--verifiers=2", "--prefill=1", "--kv-cache-memory-bytes=1MiB"]
    with start_mesh(target, *flags, "--heartbeat-timeout=2", "--log-level=error") as mesh:
        results = asyncio.run(disturbed(mesh))
        eventually(lambda: all(map(mesh.serves, mesh.processes)), 120)
    lost = Counter(answers for _, answers in results if isinstance(answers, str))
    whole = [(index, answers) for index, answers in results if not isinstance(answers, str)]
    changed = sum(answers != expected[index] for index, answers in whole)
    for _, [first, *_] in whole:
        counts.update(failovers=first.usage.failovers, accepted=first.speculation.accepted)
        counts.update({f"hand-offs {k}": v for k, v in first.usage.handoffs.outcomes.items()})
    totals = {"streams": len(results), "lost": lost.total(), "changed": changed}
    show_figures("Faults", totals | lost | dict(sorted(counts.items())))
    return not lost and not changed


def memory(target, draft):
    def resident(mesh):
        """Without the pools, which are the only files mapped from the shared-memory folder."""
        folder = str(Path(mesh.pool().path).parents[1])
        return {
            name: sum(m.rss for m in psutil.Process(p.pid).memory_maps() if folder not in m.path)
            for name, p in mesh.processes.items()
        }

    def after_asking(mesh, numbers):
        requests = [make_request(number) | {"max_tokens": 12} for number in numbers]
        answer_all(mesh, requests, 16)
        return resident(mesh)

    flags = [f"--drafter=model:{draft}", "--drafter=ngram", "--draft-tokens=3", "--threads=1"]
    with start_mesh(target, *flags, "--prefill=1", "--kv-cache-memory-bytes=4MiB") as mesh:
        before = after_asking(mesh, range(WARM_UP))
        after = after_asking(mesh, range(WARM_UP, WARM_UP + REQUESTS))
    rows = (
        {"service": name, "MB": size / 1e6, "growth": f"{after[name] / size - 1:+.1%}"}
        for name, size in before.items()
    )
    show(f"Resident memory after {WARM_UP} requests, and over {REQUESTS} more", rows)
    return all(after[name] <= (1 + LEAK) * size for name, size in before.items())


def overload(target, draft, slots=16, count=320):
    """Each load gets the same requests, twice and in opposite orders, since the machine drifts."""
    rng, seconds = random.Random(0), Counter()
    loads = [slots // 2, slots, 2 * slots, 10 * slots]
    with start_mesh(checkpoints.SMOL, f"--max-num-seqs={slots}") as mesh:
        for streams in [*loads, *reversed(loads)]:
            requests = [
                {"prompt": rng.choices(range(200, 9000), k=8), "max_tokens": 24, "ignore_eos": True}
                for _ in range(count)
            ]
            seconds[streams] += timed(answer_all, mesh, requests, streams)
    rows = ({"streams": n, "tokens/s": 2 * count * 24 / taken} for n, taken in seconds.items())
    show(f"SmolLM2-135M-Instruct with --max-num-seqs {slots}", rows)
    return True


SECTIONS = {each.__name__: each for each in (faults, memory, overload)}


def run(options):
    logging.disable(logging.WARNING)  # of each restart
    with tempfile.TemporaryDirectory() as folder:
        target = checkpoints.write_checkpoint(Path(folder, "target"))
        draft = checkpoints.write_draft(target, Path(folder, "draft"))
        if failed := [name for name in options.only if not SECTIONS[name](target, draft)]:
            sys.exit(f"failed: {', '.join(failed)}")
