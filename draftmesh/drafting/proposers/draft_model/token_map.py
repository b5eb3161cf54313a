"""Translates between the target's token ids and a draft model's.

Only the draft model's own inputs and logits are translated. Samplers, noise and trees keep the
target's ids, so grammars apply and both models meet the same noise.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.model.checkpoint.vocabulary import Vocabulary


class TokenMap(Protocol):
    def to_draft(self, tokens: Iterable[int]) -> list[int]:
        """At least one id for each token, and just one for a token that can be drafted."""

    def to_target(self, logits: Tensor) -> Tensor:
        """Minus infinity for the tokens that the draft model lacks."""


class SameIds:
    """One tokenizer. Either model may pad its vocabulary with ids that the other lacks."""

    def __init__(self, target_size: int, draft_size: int) -> None:
        self._target_size, self._draft_size = target_size, draft_size

    def to_draft(self, tokens: Iterable[int]) -> list[int]:
        return [token if token < self._draft_size else 0 for token in tokens]

    def to_target(self, logits: Tensor) -> Tensor:
        if extra := self._target_size - self._draft_size:
            return functional.pad(logits, (0, extra), value=-math.inf)
        return logits


class SharedTokens:
    """Two tokenizers. Tokens with the same bytes are one; others are spelt out in shorter ones."""

    def __init__(self, target: Vocabulary, draft: Vocabulary, device: torch.device) -> None:
        self._bytes, draft_bytes = TokenBytes(target.tokenizer), TokenBytes(draft.tokenizer)
        # Of two with the same bytes the later wins: SentencePiece lists its byte fallbacks first.
        self._ids = {draft_bytes[token]: token for token in range(draft.size) if draft_bytes[token]}
        ours = [token for token in range(target.size) if self._bytes[token] in self._ids]
        self._target_size = target.size
        self._in_target = torch.tensor(ours, dtype=torch.int64, device=device)
        self._in_draft = torch.tensor(self.to_draft(ours), dtype=torch.int64, device=device)

    def to_draft(self, tokens: Iterable[int]) -> list[int]:
        return [piece for token in tokens for piece in [*self._spell(self._bytes[token])] or [0]]

    def to_target(self, logits: Tensor) -> Tensor:
        mapped = logits.new_full((len(logits), self._target_size), -math.inf)
        return mapped.index_copy_(1, self._in_target, logits.index_select(1, self._in_draft))

    def _spell(self, text: bytes) -> Iterator[int]:
        """The longest tokens that fit, from the left. It skips a byte that none starts with."""
        while text:
            size = next((n for n in range(len(text), 0, -1) if text[:n] in self._ids), 0)
            if size:
                yield self._ids[text[:size]]
            text = text[size or 1 :]


def token_map(target: Vocabulary, draft: Vocabulary, device: torch.device) -> TokenMap:
    if target.has_ids_of(draft):
        return SameIds(target.size, draft.size)
    return SharedTokens(target, draft, device)
