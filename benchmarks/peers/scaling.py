"""The sections on long prompts and many streams. Each yields its result so far."""

import itertools
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tuning
from llama_server import Choice
from one_stream import NEVER_SLOWER
from ours import DRAFTED, PAIR, PLAIN
from results import Bar, Result, Row, Table
from rig import Rig, weight_bytes
from turns import Run, Setting, rate, require_equal, say, settle, take_turns

_PREFILL_TOKENS = 1000
_BATCH = 8
_STREAMS = {1: 48, 4: 32, 16: 24, 64: 16}  # and the tokens of each one's answer
_CONTEXTS = (400, 4000)


def _plain_choices(rig: Rig) -> list[Choice]:
    return [Choice("plain", flash) for flash in tuning.FLASH if rig.has_peer]


def prefill(rig: Rig) -> Iterator[Result]:
    def ours(name: str, prompt: list[int], max_tokens: int) -> Run:
        # With room to go on, since an answer of one token gives the drafter nothing to do.
        salt = secrets.token_hex()
        return rig.mesh.complete(prompt, 8, cache_salt=salt, ignore_eos=True, **PAIR[name])

    with rig.peers(_plain_choices(rig), _PREFILL_TOKENS) as peers:
        engines: list[dict[str, Setting]] = [{name: partial(ours, name)} for name in PAIR]
        engines += [{name: partial(p.complete, cache_prompt=False)} for name, p in peers.items()]
        prompts = [rig.text(_PREFILL_TOKENS)] * rig.arguments.repeats
        for runs in take_turns(engines, prompts, 1):
            seconds = {n: statistics.mean(r.first_seconds for r in its) for n, its in runs.items()}
            rows: list[Row] = [
                {"setting": name, "seconds": each, "tokens/s": _PREFILL_TOKENS / each}
                for name, each in seconds.items()
            ]
            bars = []
            if peers:
                times = min(seconds[name] for name in peers) / seconds[DRAFTED]
                bars.append(Bar("prefill against llama-server's best", times, rig.bar("prefill")))
            yield Result([Table("Prefill of 1,000 tokens", rows, "tokens/s")], bars, runs)


def _together(ask: Setting, prompts: list[list[int]], max_tokens: int) -> tuple[list[Run], float]:
    """The answers, and the seconds that they took."""
    settle()
    with ThreadPoolExecutor(len(prompts)) as threads:
        started = time.perf_counter()
        runs = list(threads.map(ask, prompts, itertools.repeat(max_tokens)))
        return runs, time.perf_counter() - started


def _tokens(runs: list[Run]) -> int:
    return sum(run.decoded + 1 for run in runs)


def batch(rig: Rig) -> Iterator[Result]:
    """Short prompts, uncached. No answer may end early, so all streams run throughout."""

    def ours(prompt: list[int], max_tokens: int) -> Run:
        salt = secrets.token_hex()
        return rig.mesh.complete(prompt, max_tokens, cache_salt=salt, min_tokens=max_tokens)

    repeats, max_tokens = rig.arguments.repeats, rig.arguments.max_tokens
    prompts = rig.short_prompts(_BATCH * repeats)
    choices = [*_plain_choices(rig), tuning.finalists(rig)[0]]
    tokens, seconds = defaultdict[str, int](int), defaultdict[str, float](float)
    with rig.peers(choices, max(map(len, prompts)) + max_tokens, slots=_BATCH) as peers:
        # Its `ignore_eos` forbids the end tokens, as our `min_tokens` does.
        settings: dict[str, Setting] = {DRAFTED: ours} | {
            name: partial(peer.complete, cache_prompt=False, ignore_eos=True)
            for name, peer in peers.items()
        }
        for repeat in range(repeats):
            for name in reversed(settings) if repeat % 2 else settings:
                runs, took = _together(settings[name], prompts[repeat::repeats], max_tokens)
                tokens[name] += _tokens(runs)
                seconds[name] += took
                say(f"{_BATCH} streams, {name}: {took:.1f} s")
            rates = {name: tokens[name] / seconds[name] for name in settings}
            rows: list[Row] = [
                {"setting": name, "tokens": tokens[name], "tokens/s": rates[name]} for name in rates
            ]
            times = rates[DRAFTED] / max(rates[name] for name in peers)
            yield Result(
                [Table(f"{_BATCH} streams, all their tokens together", rows, "tokens/s")],
                [Bar(f"{_BATCH} streams against llama-server's best", times, rig.bar("batch"))],
            )


def streams(rig: Rig) -> Iterator[Result]:
    """On the file's shortest prompts, read beforehand, so that decoding is most of the time."""
    most = max(_STREAMS)
    shortest = sorted(range(len(rig.prompts)), key=lambda index: len(rig.prompts[index]))[:most]
    pool = itertools.cycle(rig.prompts[index] for index in sorted(shortest))
    ask = {name: partial(rig.mesh.complete, cache_salt="streams", **PAIR[name]) for name in PAIR}
    rows: list[Row] = []
    for count, max_tokens in _STREAMS.items():
        tokens, seconds = 0, defaultdict[str, list[float]](list)
        for repeat in range(rig.arguments.repeats):
            prompts, answers = list(itertools.islice(pool, count)), {}
            if count < most or not repeat:  # or they are those of the last repeat
                _together(ask[DRAFTED], prompts, 3)
            for name in sorted(PAIR, reverse=bool(repeat % 2)):
                answers[name], took = _together(ask[name], prompts, max_tokens)
                seconds[name].append(took)
                say(f"{count} streams, {name}: {took:.1f} s")
            require_equal(answers[DRAFTED], answers[PLAIN])
            tokens += _tokens(answers[PLAIN])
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
    text = rig.text(max(_CONTEXTS))
    pair = rig.mesh.pair(cache_salt="context", ignore_eos=True)
    say(f"reading {len(text)} tokens")
    pair[DRAFTED](text, 8)

    def at(length: int, name: str, prompt: list[int], max_tokens: int) -> Run:
        return pair[name](prompt[:length], max_tokens)

    engines = [{f"{name}, {n}": partial(at, n, name) for name in pair} for n in _CONTEXTS]
    size = {n: weight_bytes(rig.model) + n * rig.kv_bytes_per_token[0] for n in _CONTEXTS}
    for runs in take_turns([dict(e) for e in engines], [text] * 2 * rig.arguments.repeats, 16):
        for length in _CONTEXTS:
            require_equal(*(runs[f"{name}, {length}"] for name in pair))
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
