"""Finds llama-server's best settings by short runs, whose rates are kept in the work folder."""

import hashlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from llama_server import DRAFT_MODEL, NGRAM, Choice
from results import Result, Row, Table
from rig import Rig, machine
from turns import rate, say, take_turns

FLASH = ("on", "off")
_FLASH_TOKENS = 16


def _fastest(
    rig: Rig, choices: list[Choice], prompts: list[list[int]], max_tokens: int, **fields: Any
) -> Choice:
    """Times the choices once for these files, and again only for `--only search`."""
    names, arguments = list(map(str, choices)), rig.arguments
    files = [Path(name).resolve() for name in (rig.llama.program, *rig.models)]
    stamps = [(str(file), file.stat().st_mtime_ns) for file in files]
    about = json.dumps([machine(), arguments.threads, stamps, names, prompts, max_tokens])
    key = hashlib.sha256(about.encode()).hexdigest()[:12]
    path = arguments.work_dir / f"search-{key}.json"
    if key not in rig.searched and (not path.exists() or "search" in (arguments.only or ())):
        say("looking for llama-server's best setting")
        with rig.peers(choices, max(map(len, prompts)) + max_tokens, mapped=True) as peers:
            engines = [{name: partial(peer.answer, **fields)} for name, peer in peers.items()]
            *_, runs = take_turns(engines, prompts, max_tokens)
        path.write_text(json.dumps({name: rate(its) for name, its in runs.items()}))
    rates = rig.searched[key] = json.loads(path.read_text())
    return max(choices, key=lambda choice: rates[str(choice)])


def best_flash(rig: Rig, method: str = "plain") -> Choice:
    """At the prompts' mean length, since attention's share of a pass grows with the context."""
    text = rig.text(sum(map(len, rig.prompts)) // len(rig.prompts))
    choices = [Choice(method, flash) for flash in FLASH]
    return _fastest(rig, choices, [text] * 3, _FLASH_TOKENS, ignore_eos=True)


def finalists(rig: Rig) -> list[Choice]:
    """The best of each kind: with a draft model if there is one, with n-grams, and plain.

    The kinds are not ranked here, since short prompts give n-grams little to copy.
    """
    arguments, plain, methods = rig.arguments, best_flash(rig), [NGRAM]
    if arguments.draft_model:
        choices = [Choice(method, plain.flash) for method in DRAFT_MODEL]
        prompts = rig.short_prompts(arguments.search_count)
        methods.insert(0, _fastest(rig, choices, prompts, arguments.search_tokens).method)
    if arguments.flash_each:
        return [*(best_flash(rig, method) for method in methods), plain]
    return [*(Choice(method, plain.flash) for method in methods), plain]


def search(rig: Rig) -> Iterator[Result]:
    finalists(rig)
    rows: list[Row] = [
        {"setting": name, "heat": heat, "tokens/s": speed}
        for heat, rates in enumerate(rig.searched.values(), 1)
        for name, speed in rates.items()
    ]
    yield Result([Table("llama-server's settings, comparable within a heat", rows)])
