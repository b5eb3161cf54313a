"""Real processes under faults, a long run and overload. docs/reliability.md explains.

python benchmarks/chaos.py [faults] [memory] [overload]
"""

import asyncio
import logging
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))  # for its generated models

from draftmesh import AsyncClient
from support import checkpoints
from support.meshes import collect_n, eventually, start_mesh

STREAMS, FAULTS, REQUESTS, WARM_UP = 1000, 40, 10_000, 2000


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
        expected = dict(asyncio.run(ask_all(mesh, requests, 16, counts)))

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
    print(f"{len(results)} streams: {lost.total()} lost, {changed} changed", *lost, sep="\n  ")
    print(*(f"  {name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    return not lost and not changed


def memory(target, draft):
    def resident(mesh):
        """Without the pools, which are the only files mapped from the shared-memory folder."""
        folder = str(Path(mesh.pool().path).parents[1])
        return {
            name: sum(m.rss for m in psutil.Process(p.pid).memory_maps() if folder not in m.path)
            for name, p in mesh.processes.items()
        }

    def run(mesh, numbers):
        requests = [make_request(number) | {"max_tokens": 12} for number in numbers]
        results = asyncio.run(ask_all(mesh, requests, 16, Counter()))
        assert not any(isinstance(answers, str) for _, answers in results)
        return resident(mesh)

    flags = [f"--drafter=model:{draft}", "--drafter=ngram", "--draft-tokens=3", "--threads=1"]
    with start_mesh(target, *flags, "--prefill=1", "--kv-cache-memory-bytes=4MiB") as mesh:
        before, after = run(mesh, range(WARM_UP)), run(mesh, range(WARM_UP, WARM_UP + REQUESTS))
    print(f"resident MB after {WARM_UP} requests, and after {REQUESTS} more")
    for name, size in before.items():
        print(
            f"  {name:<18}{size / 1e6:7.1f}{after[name] / 1e6:7.1f}{after[name] / size - 1:+7.1%}"
        )
    return all(after[name] <= 1.05 * size for name, size in before.items())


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
            started = time.perf_counter()
            results = asyncio.run(ask_all(mesh, requests, streams, Counter()))
            seconds[streams] += time.perf_counter() - started
            assert not any(isinstance(answers, str) for _, answers in results)
    print(f"SmolLM2-135M-Instruct with --max-num-seqs {slots}")
    for streams, taken in seconds.items():
        share = min(seconds.values()) / taken
        print(
            f"  {streams:4} streams{2 * count * 24 / taken:6.0f} tokens/s{share:6.0%} of the peak"
        )
    return min(seconds.values()) / seconds[10 * slots] >= 0.9


def main():
    logging.disable(logging.WARNING)  # of each restart
    parts = {part.__name__: part for part in (faults, memory, overload)}
    with tempfile.TemporaryDirectory() as folder:
        target = checkpoints.write_checkpoint(Path(folder, "target"))
        draft = checkpoints.write_draft(target, Path(folder, "draft"))
        failed = [name for name in sys.argv[1:] or parts if not parts[name](target, draft)]
    sys.exit(f"short of the bar: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
