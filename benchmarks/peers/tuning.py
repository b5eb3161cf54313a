"""Finds llama-server's best settings by short runs, whose rates are kept in the work folder."""

import hashlib
import json
from functools import partial
from pathlib import Path

from benchmarks.peers.llama_server import DRAFT_MODEL, NGRAM, Choice
from benchmarks.peers.results import Table
from benchmarks.shared.machine import machine
from benchmarks.shared.turns import alternating, rate, say

FLASH = ("on", "off")
_FLASH_TOKENS = 16


def _fastest(rig, choices, prompts, max_tokens, **fields):
    """Times the choices once for these files, and again only for `--only search`."""
    names, options = list(map(str, choices)), rig.options
    files = [Path(name).resolve() for name in (rig.llama.program, *rig.models)]
    stamps = [(str(file), file.stat().st_mtime_ns) for file in files]
    about = json.dumps([machine(), options.threads, stamps, names, prompts, max_tokens])
    key = hashlib.sha256(about.encode()).hexdigest()[:12]
    path = options.work_dir / f"search-{key}.json"
    if key not in rig.searched and (not path.exists() or "search" in options.only):
        say("looking for llama-server's best setting")
        with rig.peers(choices, max(map(len, prompts)) + max_tokens, mapped=True) as peers:
            settings = {name: partial(peer.answer, **fields) for name, peer in peers.items()}
            runs = alternating(settings, prompts, max_tokens)
        path.write_text(json.dumps({name: rate(its) for name, its in runs.items()}))
    rates = rig.searched[key] = json.loads(path.read_text())
    return max(choices, key=lambda choice: rates[str(choice)])


def best_flash(rig, method="plain"):
    """At the prompts' mean length, since attention's share of a pass grows with the context."""
    text = rig.text(sum(map(len, rig.prompts)) // len(rig.prompts))
    choices = [Choice(method, flash) for flash in FLASH]
    return _fastest(rig, choices, [text] * 3, _FLASH_TOKENS, ignore_eos=True)


def finalists(rig):
    """The best of each kind: with a draft model if there is one, with n-grams, and plain.

    The kinds are not ranked here, since short prompts give n-grams little to copy.
    """
    options, plain, methods = rig.options, best_flash(rig), [NGRAM]
    if options.draft_model:
        choices = [Choice(method, plain.flash) for method in DRAFT_MODEL]
        prompts = rig.short_prompts(options.search_count)
        methods.insert(0, _fastest(rig, choices, prompts, options.search_tokens).method)
    if options.flash_each:
        return [*(best_flash(rig, method) for method in methods), plain]
    return [*(Choice(method, plain.flash) for method in methods), plain]


def search(rig):
    finalists(rig)
    rows = [
        {"setting": name, "heat": heat, "tokens/s": speed}
        for heat, rates in enumerate(rig.searched.values(), 1)
        for name, speed in rates.items()
    ]
    yield [Table("llama-server's settings, comparable within a heat", rows)]
