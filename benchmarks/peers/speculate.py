"""Greedy speculative decoding as llama.cpp's examples do it: one chain of guesses a step.

The bindings' own loop has no draft model, and copies the logits of every row of the prompt.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

Pick = Callable[[list[int], int], list[int]]  # the target's choices after a text's last N tokens
Guess = Callable[[list[int]], tuple[int, float]]  # a draft model's next token, and its confidence
_LONGEST_MATCH = 4


@dataclass(frozen=True)
class Method:
    kind: str = "plain"  # or "lookup", or "draft model"
    tokens: int = 0  # the longest draft
    min_match: int = 1
    min_confidence: float = 0
    keep_unsure: bool = False  # the guess that falls under min_confidence is checked too

    def __str__(self) -> str:
        if self.kind == "plain":
            return self.kind
        rule = f", matches from {self.min_match}" if self.kind == "lookup" else ""
        if self.min_confidence:
            rule = f", stops {'after' if self.keep_unsure else 'before'} p < {self.min_confidence}"
        return f"{self.kind} (up to {self.tokens}{rule})"

    def draft(self, text: list[int], room: int, guess: Guess) -> list[int]:
        count = min(self.tokens, room)
        if self.kind == "lookup":
            return _look_up(text, self.min_match, count)
        chain: list[int] = []
        while len(chain) < count:
            token, confidence = guess(text + chain)
            if confidence < self.min_confidence:
                return [*chain, token] if self.keep_unsure else chain
            chain.append(token)
        return chain


def _look_up(text: list[int], min_match: int, count: int) -> list[int]:
    """What followed the first occurrence of the longest ending that has occurred before."""
    letters = "".join(map(chr, text))  # for the speed of str.find
    for size in range(_LONGEST_MATCH, min_match - 1, -1):
        if (at := letters.find(letters[-size:], 0, -1)) >= 0:
            return text[at + size :][:count]
    return []


def decode(
    method: Method, pick: Pick, guess: Guess, prompt: list[int], max_tokens: int, ends: Set[int]
) -> Iterator[list[int]]:
    """Yields each step's tokens."""
    text, chain = list(prompt), list[int]()
    while True:
        picks, kept = pick(text + chain, len(chain) + 1), 0
        while kept < len(chain) and chain[kept] == picks[kept] and picks[kept] not in ends:
            kept += 1
        text += picks[: kept + 1]
        yield picks[: kept + 1]
        left = len(prompt) + max_tokens - len(text)
        if not left or text[-1] in ends:
            return
        chain = method.draft(text, left - 1, guess)
