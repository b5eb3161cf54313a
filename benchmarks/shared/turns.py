"""Timing. Settings take turns on each prompt, since a machine's speed drifts.

A setting is a function from a prompt and the most tokens to give, to a `Run`.
"""

import itertools
import secrets
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from draftmesh.tools.bench.measure import measure

_MAX_BUSY_SECONDS = 120


@dataclass(frozen=True)
class Run:
    """One answer. Decoding is what follows the first delivery, which belongs to the prompt."""

    answer: list | str  # its text, from a server that gives no token ids
    first_seconds: float
    decoded: int
    decode_seconds: float
    steps: int
    stage_seconds: dict[str, float] = field(default_factory=dict)
    drafted_by_source: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, measured):
        usage, stages = measured.usage, measured.usage.decode_timings.ListFields()
        return cls(
            answer=measured.token_ids or measured.text,
            first_seconds=measured.first - measured.sent,
            decoded=usage.completion_tokens - 1,
            decode_seconds=measured.last - measured.first,
            steps=max(0, usage.speculation.steps - 1),
            stage_seconds={stage.name.removesuffix("_ns"): ns / 1e9 for stage, ns in stages},
            drafted_by_source=dict(usage.speculation.drafted_by_source),
        )


def asking(client, **fields):
    """The setting of a mesh's gRPC client. It is greedy, unless the fields say otherwise."""

    def ask(prompt, max_tokens, **more):
        sampling = {"temperature": 0, "max_tokens": max_tokens} | fields | more
        return Run.of(measure(client, prompt, **sampling))

    return ask


def uncached(setting):
    return lambda *request, **fields: setting(*request, cache_salt=secrets.token_hex(), **fields)


def together(setting):
    """A setting whose prompt is a list of them, sent at once. All of its time is decoding."""

    def ask(prompts, max_tokens):
        with ThreadPoolExecutor(len(prompts)) as threads:
            started = time.perf_counter()
            runs = list(threads.map(setting, prompts, itertools.repeat(max_tokens)))
            seconds = time.perf_counter() - started
        tokens, steps = sum(r.decoded + 1 for r in runs), sum(r.steps + 1 for r in runs)
        return Run([run.answer for run in runs], 0, tokens, seconds, steps)

    return ask


def ratio(numerator, denominator):
    return numerator / denominator if denominator else float("nan")


def rate(runs):
    """Tokens a second."""
    return ratio(sum(run.decoded for run in runs), sum(run.decode_seconds for run in runs))


def tokens_per_step(runs):
    return ratio(sum(run.decoded for run in runs), sum(run.steps for run in runs))


def stage_ms(runs, stage):
    """For each step."""
    seconds = sum(run.stage_seconds.get(stage, 0) for run in runs)
    return ratio(1000 * seconds, sum(run.steps for run in runs))


def first_seconds(runs):
    return statistics.mean(run.first_seconds for run in runs)


def lead(ours, other):
    """How many times faster `ours` is, on the prompts that both have answered."""
    return ratio(rate(ours[: len(other)]), rate(other[: len(ours)]))


def require_equal(first, *others):
    for runs in others:
        for number, (one, other) in enumerate(zip(first, runs, strict=False), 1):
            if one.answer != other.answer:
                raise AssertionError(
                    f"a setting changed answer {number}: {one.answer}, against {other.answer}"
                )


def _cpu_seconds():
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def wait_until_idle():
    """Threads spin a while after their work, and `self` loads its weights after the start."""
    deadline = time.monotonic() + _MAX_BUSY_SECONDS
    while time.monotonic() < deadline:
        before = _cpu_seconds()
        time.sleep(0.1)
        if _cpu_seconds() - before < 0.025:  # two ticks of the kernel's clock, with the counting
            return
    raise SystemExit("idle threads keep spinning; unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")


def take_turns(engines, prompts, max_tokens):
    """Yields each setting's runs so far after each prompt.

    An engine is a dict of settings by name. The engines' order alternates. Within an engine it is
    fixed: its first setting reads the prompt, and the others find it cached.
    """
    runs = {name: [] for engine in engines for name in engine}
    for index, prompt in enumerate(prompts):
        for engine in reversed(engines) if index % 2 else engines:
            for name, setting in engine.items():
                wait_until_idle()
                runs[name].append(run := setting(prompt, max_tokens))
                say(f"{index + 1}/{len(prompts)} {name}: {rate([run]):.1f} tokens/s")
        wait_until_idle()
        yield runs


def alternating(settings, prompts, max_tokens):
    """All runs of settings that are each an engine of their own."""
    *_, runs = take_turns([{name: each} for name, each in settings.items()], prompts, max_tokens)
    return runs


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def median_seconds(ways, rounds):
    """Calls the functions of a dict in turn, and gives each one's median by its key."""
    times = [{name: timed(way) for name, way in ways.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in ways}


def say(progress):
    print(progress, file=sys.stderr, flush=True)
