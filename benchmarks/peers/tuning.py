"""Finds each llama-server's best settings by short runs, and keeps their rates in a file."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.peers.llama_server import DRAFT_MODEL, NGRAM, Choice
from benchmarks.peers.results import Table
from benchmarks.shared.machine import machine
from benchmarks.shared.turns import alternating, rate, say

FLASH = ("on", "off")
DECODING, PREFILL = "tokens/s", "prefill tokens/s"
_PLAIN_TOKENS = 16


def _fastest(rig, choices, prompts, max_tokens, measure=DECODING, **fields):
    """None or one of an engine's choices. They are timed once for these files, and again only
    for `--only search`."""
    names, options = list(map(str, choices)), rig.options
    files = [Path(name).resolve() for name in (rig.llamas[choices[0].engine].program, *rig.models)]
    stamps = [(str(file), file.stat().st_mtime_ns) for file in files]
    about = json.dumps([machine(), options.threads, stamps, names, prompts, max_tokens])
    key = hashlib.sha256(about.encode()).hexdigest()[:12]
    path = options.work_dir / f"search-{key}.json"
    if key not in rig.searched and (not path.exists() or "search" in options.only):
        say(f"looking for {choices[0].engine}'s best setting")
        with rig.llama_servers(choices, max(map(len, prompts)) + max_tokens, mapped=True) as peers:
            settings = {name: partial(peer.answer, **fields) for name, peer in peers.items()}
            runs = alternating(settings, prompts, max_tokens)
        found = {
            name: {DECODING: rate(its), PREFILL: len(prompts[0]) / its[0].first_seconds}
            for name, its in runs.items()
        }
        path.write_text(json.dumps(found))
    rates = rig.searched[key] = json.loads(path.read_text())
    timed = [choice for choice in choices if str(choice) in rates]
    return sorted(timed, key=lambda choice: rates[str(choice)][measure])[-1:]


def best_plain(rig, measure=DECODING):
    """Of each engine. At the prompts' mean length, since attention's share grows with it."""
    if not rig.llamas:
        return []
    text, best = rig.text(sum(map(len, rig.prompts)) // len(rig.prompts)), []
    for engine in rig.llamas:
        choices = [Choice("plain", *each, engine) for each in product(FLASH, (True, False))]
        best += _fastest(rig, choices, [text] * 3, _PLAIN_TOKENS, measure, ignore_eos=True)
    return best


def finalists(rig):
    """Each engine's best of each kind: with a draft model if there is one, with n-grams, and plain.

    The kinds are not ranked here, since short prompts give n-grams little to copy.
    """
    options, best = rig.options, []
    for plain in best_plain(rig):
        if options.draft_model:
            choices = [replace(plain, method=method) for method in DRAFT_MODEL]
            prompts = rig.short_prompts(options.search_count)
            best += _fastest(rig, choices, prompts, options.search_tokens)
        best += [replace(plain, method=NGRAM), plain]
    return best


def search(rig):
    finalists(rig)
    rows = [
        {"setting": name, "heat": heat} | rates
        for heat, settings in enumerate(rig.searched.values(), 1)
        for name, rates in settings.items()
    ]
    yield [Table("The peers' settings, comparable within a heat", rows)]
