"""The sections on long prompts and many streams."""

import itertools
from dataclasses import replace
from functools import partial

from benchmarks.peers import tuning
from benchmarks.peers.results import DRAFTED, PLAIN, Table
from benchmarks.peers.rig import pair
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
_STREAMS = {1: 48, 4: 32, 16: 24, 64: 16}  # and the tokens of each one's answer


def _against_ours(title, rates, runs):
    rows = [
        {"setting": name, "tokens/s": each, f"{DRAFTED}: times this": rates[DRAFTED] / each}
        for name, each in rates.items()
    ]
    return [Table(title, rows, "tokens/s", runs)]


def prefill(rig):
    """The answers go on after their first token, or the drafter would have nothing to do."""
    settings = {DRAFTED: partial(rig.mesh.complete, ignore_eos=True)}
    texts = [rig.text(_PREFILL_TOKENS, 1 + n * _PREFILL_TOKENS) for n in range(rig.options.repeats)]
    with rig.peers(tuning.best_plain(rig, tuning.PREFILL), _PREFILL_TOKENS) as peers:
        settings |= {name: peer.complete for name, peer in peers.items()}
        runs = alternating(settings, texts, 8)
    rates = {name: _PREFILL_TOKENS / first_seconds(its) for name, its in runs.items()}
    yield _against_ours(f"Prefill of {_PREFILL_TOKENS:,} tokens", rates, runs)


def context(rig):
    """One long prompt, and its answer. Attention is most of the work, so -fa is chosen again."""
    options, length = rig.options, rig.options.context
    best = tuning.best_plain(rig, tuning.PREFILL)
    choices = [replace(choice, flash=flash) for choice in best for flash in options.context_flash]
    engines = [pair(rig.mesh, ignore_eos=True)]
    with rig.peers(choices, length + options.max_tokens) as peers:
        engines += [{name: partial(p.complete, ignore_eos=True)} for name, p in peers.items()]
        [runs] = take_turns(engines, [rig.text(length, 2)], options.max_tokens)
    require_equal(runs[DRAFTED], runs[PLAIN])
    prefills = {name: length / first_seconds(its) for name, its in runs.items() if name != PLAIN}
    tables = _against_ours(f"Prefill of {length:,} tokens", prefills, runs)
    yield tables + _against_ours("Decoding after it", {n: rate(r) for n, r in runs.items()}, runs)


def batch(rig):
    """Short prompts, uncached. No answer may end early, so all streams run throughout."""
    count, repeats, max_tokens = rig.options.batch, rig.options.repeats, rig.options.max_tokens
    prompts = rig.short_prompts(count * repeats)
    choices = dict.fromkeys([*tuning.best_plain(rig), *tuning.best_plain(rig, tuning.PREFILL)])
    settings = {DRAFTED: together(uncached(partial(rig.mesh.complete, min_tokens=max_tokens)))}
    with rig.peers(choices, max(map(len, prompts)) + max_tokens, slots=count) as peers:
        for name, peer in peers.items():
            # llama-server's `ignore_eos` forbids end tokens, as `min_tokens` does.
            complete = partial(peer.complete, cache_prompt=False, ignore_eos=True)
            settings[name] = together(uncached(complete))
        runs = alternating(settings, [prompts[n::repeats] for n in range(repeats)], max_tokens)
    rates = {name: rate(its) for name, its in runs.items()}
    yield _against_ours(f"{count} streams, all their tokens together", rates, runs)


def _as_one_tenant(setting):
    """As `together`, for a salt and its prompts."""

    def ask(batch, max_tokens):
        salt, prompts = batch
        return together(partial(setting, cache_salt=salt))(prompts, max_tokens)

    return ask


def streams(rig):
    """On the file's shortest prompts, read beforehand, so that decoding is most of the time."""
    shortest = sorted(rig.prompts, key=len)[: max(_STREAMS)]
    pool, rows = itertools.cycle(prompt for prompt in rig.prompts if prompt in shortest), []
    settings = {name: _as_one_tenant(each) for name, each in pair(rig.mesh).items()}
    for count, max_tokens in _STREAMS.items():
        # Prompts recur, and the lookups must have seen no part of a timed answer.
        salts = (f"{count} streams, {repeat}" for repeat in range(rig.options.repeats))
        batches = [(salt, list(itertools.islice(pool, count))) for salt in salts]
        for each in batches:
            settings[PLAIN](each, 1)
        drafted, plain = alternating(settings, batches, max_tokens).values()
        require_equal(drafted, plain)
        each = (f"{lead([one], [other]):.2f}" for one, other in zip(drafted, plain, strict=True))
        row = {"streams": count, "drafted tokens/s": rate(drafted), "plain tokens/s": rate(plain)}
        rows.append(row | {"times plain": lead(drafted, plain), "by repeat": ", ".join(each)})
        yield [Table("Streams at once, all their tokens together", rows, "times plain")]
