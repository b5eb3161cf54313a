"""The sections on long prompts and many streams."""

import itertools
from functools import partial

from benchmarks.peers import tuning
from benchmarks.peers.llama_server import Choice
from benchmarks.peers.results import DRAFTED, PLAIN, Table
from benchmarks.peers.rig import kv_bytes_per_token, pair, weight_bytes
from benchmarks.shared.turns import (
    alternating,
    first_seconds,
    lead,
    rate,
    require_equal,
    take_turns,
    together,
    uncached,
)

_PREFILL_TOKENS = 1000
_BATCH = 8
_STREAMS = {1: 48, 4: 32, 16: 24, 64: 16}  # and the tokens of each one's answer
_CONTEXTS = (400, 4000)


def _plain_choices(rig):
    return [Choice("plain", flash) for flash in tuning.FLASH if rig.has_peer]


def _against_ours(title, rates, runs):
    rows = [
        {"setting": name, "tokens/s": each, f"{DRAFTED}: times this": rates[DRAFTED] / each}
        for name, each in rates.items()
    ]
    return [Table(title, rows, "tokens/s", runs)]


def prefill(rig):
    """The answers go on after their first token, or the drafter would have nothing to do."""
    settings = {name: uncached(each) for name, each in pair(rig.mesh, ignore_eos=True).items()}
    with rig.peers(_plain_choices(rig), _PREFILL_TOKENS) as peers:
        settings |= {name: partial(p.complete, cache_prompt=False) for name, p in peers.items()}
        runs = alternating(settings, [rig.text(_PREFILL_TOKENS)] * rig.options.repeats, 8)
    rates = {name: _PREFILL_TOKENS / first_seconds(its) for name, its in runs.items()}
    yield _against_ours(f"Prefill of {_PREFILL_TOKENS:,} tokens", rates, runs)


def batch(rig):
    """Short prompts, uncached. No answer may end early, so all streams run throughout."""
    repeats, max_tokens = rig.options.repeats, rig.options.max_tokens
    prompts = rig.short_prompts(_BATCH * repeats)
    choices = [*_plain_choices(rig), tuning.finalists(rig)[0]]
    settings = {DRAFTED: together(uncached(partial(rig.mesh.complete, min_tokens=max_tokens)))}
    with rig.peers(choices, max(map(len, prompts)) + max_tokens, slots=_BATCH) as peers:
        for (
            name,
            peer,
        ) in peers.items():  # its `ignore_eos` forbids end tokens, as `min_tokens` does
            settings[name] = together(partial(peer.complete, cache_prompt=False, ignore_eos=True))
        runs = alternating(settings, [prompts[n::repeats] for n in range(repeats)], max_tokens)
    rates = {name: rate(its) for name, its in runs.items()}
    yield _against_ours(f"{_BATCH} streams, all their tokens together", rates, runs)


def streams(rig):
    """On the file's shortest prompts, read beforehand, so that decoding is most of the time."""
    shortest = sorted(rig.prompts, key=len)[: max(_STREAMS)]
    pool, rows = itertools.cycle(prompt for prompt in rig.prompts if prompt in shortest), []
    settings = {name: together(each) for name, each in pair(rig.mesh, cache_salt="streams").items()}
    for count, max_tokens in _STREAMS.items():
        batches = [list(itertools.islice(pool, count)) for _ in range(rig.options.repeats)]
        for prompts in batches:
            settings[DRAFTED](prompts, 3)
        drafted, plain = alternating(settings, batches, max_tokens).values()
        require_equal(drafted, plain)
        each = (f"{lead([one], [other]):.2f}" for one, other in zip(drafted, plain, strict=True))
        row = {"streams": count, "drafted tokens/s": rate(drafted), "plain tokens/s": rate(plain)}
        rows.append(row | {"times plain": lead(drafted, plain), "by repeat": ", ".join(each)})
        yield [Table("Streams at once, all their tokens together", rows, "times plain")]


def context(rig):
    """The long text is read once. The short one is its start, and so is cached with it."""
    text, ours = rig.text(max(_CONTEXTS)), pair(rig.mesh, cache_salt="context", ignore_eos=True)
    ours[DRAFTED](text, 8)

    def at(length, name, prompt, max_tokens):
        return ours[name](prompt[:length], max_tokens)

    engines = [{(name, n): partial(at, n, name) for name in ours} for n in _CONTEXTS]
    *_, runs = take_turns(engines, [text] * 2 * rig.options.repeats, 16)
    for length in _CONTEXTS:
        require_equal(runs[DRAFTED, length], runs[PLAIN, length])
    weights, token = weight_bytes(rig.model), kv_bytes_per_token(rig.model)
    rows = [
        {
            "tokens of context": length,
            "GB of weights and cache": (weights + length * token) / 1e9,
            "plain ms a token": 1000 / rate(runs[PLAIN, length]),
            "drafted ms a token": 1000 / rate(runs[DRAFTED, length]),
        }
        for length in _CONTEXTS
    ]
    yield [Table("By tokens of context", rows, "plain ms a token")]
