"""The sections on long prompts and many streams. Each yields its result so far."""

import itertools
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import llama
from one_stream import NEVER_SLOWER
from ours import DRAFTED, PAIR, PLAIN
from results import Bar, Result, Row, Table
from rig import DTYPE, Rig
from search import FLASH
from turns import Run, rate, require_equal, say, take_turns

from draftmesh.tools.bench.measure import measure

_PREFILL_TOKENS = 1000
_STREAMS = {1: 48, 4: 32, 16: 24, 64: 16}  # and the tokens of each one's answer
_CONTEXTS = (400, 4000)


def prefill(rig: Rig) -> Iterator[Result]:
    def ours(prompt: list[int], max_tokens: int) -> Run:
        # With room to go on, since an answer of one token gives the drafter nothing to do.
        return rig.mesh.setting(cache_salt=secrets.token_hex(), ignore_eos=True)(prompt, 8)

    def peer(context: llama.Context, prompt: list[int], max_tokens: int) -> Run:
        context.forget()
        return llama.setting(context, rig.ends)(prompt, max_tokens)

    with rig.load(rig.target, "BF16", _PREFILL_TOKENS) as model:
        names = {f"llama.cpp, flash attention {'on' if f else 'off'}": f for f in FLASH}
        peers = {name: partial(peer, model.context(flash)) for name, flash in names.items()}
        prompts = [rig.text(_PREFILL_TOKENS)] * rig.arguments.repeats
        for runs in take_turns([{DRAFTED: ours}, dict(peers)], prompts, 1):
            seconds = {n: statistics.mean(r.first_seconds for r in its) for n, its in runs.items()}
            rows: list[Row] = [
                {"setting": name, "seconds": each, "tokens/s": _PREFILL_TOKENS / each}
                for name, each in seconds.items()
            ]
            times = min(seconds[name] for name in peers) / seconds[DRAFTED]
            yield Result(
                [Table("Prefill of 1,000 tokens", rows, "tokens/s")],
                [Bar("prefill of 1,000 tokens against llama.cpp", times, 1.3)],
                runs,
            )


def _together(rig: Rig, prompts: list[list[int]], **options: Any) -> tuple[list[list[int]], float]:
    """The answers, and the seconds that they took."""
    ask = partial(measure, rig.mesh.client, temperature=0, cache_salt="streams", **options)
    with ThreadPoolExecutor(len(prompts)) as threads:
        started = time.perf_counter()
        answers = [measured.token_ids for measured in threads.map(ask, prompts)]
        return answers, time.perf_counter() - started


def streams(rig: Rig) -> Iterator[Result]:
    """On the file's shortest prompts, read beforehand, so that decoding is most of the time."""
    most = max(_STREAMS)
    shortest = sorted(range(len(rig.prompts)), key=lambda index: len(rig.prompts[index]))[:most]
    pool = itertools.cycle(rig.prompts[index] for index in sorted(shortest))
    rows: list[Row] = []
    for count, max_tokens in _STREAMS.items():
        tokens, seconds = 0, defaultdict[str, list[float]](list)
        for repeat in range(rig.arguments.repeats):
            prompts, answers = list(itertools.islice(pool, count)), {}
            if count < most or not repeat:  # or they are those of the last repeat
                _together(rig, prompts, max_tokens=3)
            for name in sorted(PAIR, reverse=bool(repeat % 2)):
                answers[name], took = _together(rig, prompts, max_tokens=max_tokens, **PAIR[name])
                seconds[name].append(took)
                say(f"{count} streams, {name}: {took:.1f} s")
            require_equal(answers[DRAFTED], answers[PLAIN])
            tokens += sum(map(len, answers[PLAIN]))
        each = [p / d for p, d in zip(seconds[PLAIN], seconds[DRAFTED], strict=True)]
        rows.append(
            {
                "streams": count,
                "tokens an answer": max_tokens,
                "plain tokens/s": tokens / sum(seconds[PLAIN]),
                "drafted tokens/s": tokens / sum(seconds[DRAFTED]),
                "times plain": sum(seconds[PLAIN]) / sum(seconds[DRAFTED]),
                "by repeat": ", ".join(f"{times:.2f}" for times in each),
            }
        )
        worst = min(float(row["times plain"]) for row in rows)
        yield Result(
            [Table("Streams at once, all their tokens together", rows, "times plain")],
            [Bar("the worst number of streams against our plain decoding", worst, NEVER_SLOWER)],
        )


def context(rig: Rig) -> Iterator[Result]:
    """The long text is read once. The short one is its start, and so is cached with it."""
    text, config = rig.text(max(_CONTEXTS)), rig.target.config
    pair = rig.mesh.pair(cache_salt="context", ignore_eos=True)
    say(f"reading {len(text)} tokens")
    pair[DRAFTED](text, 8)

    def at(length: int, name: str, prompt: list[int], max_tokens: int) -> Run:
        return pair[name](prompt[:length], max_tokens)

    engines = [{f"{name}, {n}": partial(at, n, name) for name in pair} for n in _CONTEXTS]
    size = {n: config.weight_bytes(DTYPE) + n * config.kv_bytes_per_token(DTYPE) for n in _CONTEXTS}
    for runs in take_turns([dict(e) for e in engines], [text] * 2 * rig.arguments.repeats, 16):
        for length in _CONTEXTS:
            require_equal(*([run.tokens for run in runs[f"{name}, {length}"]] for name in pair))
        ms = {name: 1000 / rate(its) for name, its in runs.items()}
        rows: list[Row] = [
            {
                "tokens of context": length,
                "GB of weights and cache": size[length] / 1e9,
                "plain ms a token": ms[f"{PLAIN}, {length}"],
                "drafted ms a token": ms[f"{DRAFTED}, {length}"],
            }
            for length in _CONTEXTS
        ]
        short, long = _CONTEXTS
        growth = ms[f"{PLAIN}, {long}"] / ms[f"{PLAIN}, {short}"]
        measure_name = "growth of a plain token's time from 400 to 4,000 tokens, against the bytes'"
        yield Result(
            [Table("By tokens of context", rows, "plain ms a token")],
            [Bar(measure_name, growth, size[long] / size[short], at_most=True)],
            runs,
        )
