"""Finds llama.cpp's best setting for each method.

Timing hundreds of settings would take hours, and drift would pick the winner. So the target
answers a few prompts once, each setting is replayed on those answers, and its passes are
priced at their measured times.
"""

import functools
import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from speculate import Guess, Method, Pick, decode

MAX_DRAFT = 10
FLASH = (False, True)
_REPEATS = 5
Text = tuple[list[int], list[int]]  # a prompt, and the target's answer


@dataclass(frozen=True)
class Choice:
    method: Method
    flash: bool
    draft_flash: bool
    expected_tokens_per_s: float


def methods() -> Iterator[Method]:
    yield Method()
    for tokens in range(1, MAX_DRAFT + 1):
        for min_match in (1, 2, 3, 4):
            yield Method("lookup", tokens, min_match)
        yield Method("draft model", tokens)
        for tenths, keep in itertools.product(range(2, 10), (False, True)):
            yield Method("draft model", tokens, min_confidence=tenths / 10, keep_unsure=keep)


def time_passes(
    picks: Mapping[bool, Pick], text: list[int], max_rows: int
) -> dict[bool, dict[int, float]]:
    """Seconds, by flash attention and by rows, at the end of the text."""
    samples = defaultdict(list)
    for pick in picks.values():
        pick(text, 1)
    for _, rows, flash in itertools.product(range(_REPEATS), range(1, max_rows + 1), picks):
        started = time.perf_counter()
        picks[flash](text, rows)
        samples[flash, rows].append(time.perf_counter() - started)
    return {
        flash: {rows: statistics.median(samples[flash, rows]) for rows in range(1, max_rows + 1)}
        for flash in picks
    }


def replay(method: Method, text: Text, guess: Guess) -> tuple[Counter[int], int]:
    """The target's passes after the first, by rows, and the draft model's passes."""
    (prompt, answer), passes, guesses = text, list[int](), 0
    whole = prompt + answer

    def pick(tokens: list[int], rows: int) -> list[int]:
        passes.append(rows)
        return whole[len(tokens) - rows + 1 : len(tokens) + 1]  # right up to the first miss

    def counted(tokens: list[int]) -> tuple[int, float]:
        nonlocal guesses
        guesses += 1
        return guess(tokens)

    list(decode(method, pick, counted, prompt, len(answer), frozenset()))
    return Counter(passes[1:]), guesses


def best_choices(
    texts: list[Text],
    guess: Guess,
    pass_seconds: dict[bool, dict[int, float]],
    guess_seconds: dict[bool, float],
) -> list[Choice]:
    """The best of each kind of method, fastest first."""
    remembered = functools.cache(lambda tokens: guess(list(tokens)))
    passes, guesses = defaultdict[Method, Counter[int]](Counter), Counter[Method]()
    for text, method in itertools.product(texts, methods()):  # by text, for the draft model's cache
        rows, count = replay(method, text, lambda tokens: remembered(tuple(tokens)))
        passes[method] += rows
        guesses[method] += count
    decoded = sum(len(answer) - 1 for _, answer in texts)
    if not decoded:
        raise SystemExit("every answer has one token, so there is no decoding to tune")
    draft_flash, choices = min(guess_seconds, key=guess_seconds.__getitem__), []
    for method, (flash, cost) in itertools.product(passes, pass_seconds.items()):
        seconds = sum(count * cost[rows] for rows, count in passes[method].items())
        seconds += guesses[method] * guess_seconds[draft_flash]
        choices.append(Choice(method, flash, draft_flash, decoded / seconds))
    best: dict[str, Choice] = {}
    for choice in sorted(choices, key=lambda choice: -choice.expected_tokens_per_s):
        best.setdefault(choice.method.kind, choice)
    return list(best.values())
