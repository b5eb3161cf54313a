"""The loop and the search that benchmarks/peers runs llama.cpp with, on a made-up model."""

import importlib
from pathlib import Path

import pytest

PROMPT = [1, 2, 3]


@pytest.fixture
def search(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks" / "peers")
    return importlib.import_module("search")


def following(text):
    return (text[-1] + 1) % 7


def pick(text, rows):
    return [following(text[:end]) for end in range(len(text) - rows + 1, len(text) + 1)]


def guess(text):
    """Wrong after a 5, and knows it."""
    return (0, 0.1) if text[-1] == 5 else (following(text), 0.95)


@pytest.mark.parametrize(("ends", "length"), [(set(), 20), ({2}, 6)])
def test_every_method_gives_the_plain_answer_and_its_replay_the_same_passes(search, ends, length):
    answer = [(4 + n) % 7 for n in range(length)]
    for method in search.methods():
        steps = list(search.decode(method, pick, guess, PROMPT, 20, ends))
        assert [token for step in steps for token in step] == answer
        passes, _ = search.replay(method, (PROMPT, answer), guess)
        assert passes.total() == len(steps) - 1


def test_the_search_weighs_a_drafts_tokens_against_its_cost(search):
    texts = [(PROMPT, [(4 + n) % 7 for n in range(40)])]
    rows = range(1, search.MAX_DRAFT + 2)
    costs = {True: {n: 1 if n <= 4 else 10 for n in rows}, False: dict.fromkeys(rows, 5)}
    cheap = search.best_choices(texts, guess, costs, {True: 0.02, False: 0.01})
    assert [choice.method.kind for choice in cheap] == ["draft model", "lookup", "plain"]
    assert (cheap[0].method.tokens, cheap[0].flash, cheap[0].draft_flash) == (3, True, False)
    dear = search.best_choices(texts, guess, costs, {True: 2})
    assert [choice.method.kind for choice in dear] == ["lookup", "plain", "draft model"]
