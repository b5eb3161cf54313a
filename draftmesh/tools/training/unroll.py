"""Runs a head as drafting would from every position of some answers at once.

Depth 0 reads the target's states. Each later depth reads the head's own, and attends to the
committed slots up to its root and to its own chain, with the answer's tokens as the guesses.
"""

import random
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh.model.heads import Head
from draftmesh.model.layers.passes import Segment
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.spec import CacheSpec
from draftmesh.tools.training.answers import Answer
from draftmesh_kernels import rotate


class MaskedAttention:
    """Each answer's rows attend to what it has stored in a layer so far, under a given mask."""

    def __init__(self, cache: CacheSpec) -> None:
        self._cache = cache
        # The caller sets these before each pass, with an entry for each answer:
        self.rows: list[int] = []
        self.visible: list[Tensor] = []  # [rows, stored rows]
        # Keys and values, by layer, pass and answer.
        self._pairs: dict[int, list[tuple[Tensor, ...]]] = defaultdict(list)

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        cache = self._cache
        sizes = [cache.heads, cache.kv_heads, cache.kv_heads]
        queries, keys, values = torch.split(qkv.view(len(qkv), -1, cache.head_dim), sizes, 1)
        pairs = torch.stack([rotate(keys, rotations), values], 1)
        self._pairs[layer].append(torch.split(pairs, self.rows))
        return rotate(queries, rotations)

    def store_latents(self, layer: int, keys: Tensor) -> None:
        raise TypeError("a trained head has ordinary attention, whatever its target has")

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        results = []
        for own, visible, *pairs in zip(
            torch.split(queries, self.rows), self.visible, *self._pairs[layer], strict=True
        ):
            keys, values = torch.cat(pairs).permute(1, 2, 0, 3)[:, None]
            mixed = functional.scaled_dot_product_attention(
                own.transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
            )
            results.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(results)


class Unrolled:
    """How the trainer runs an MTP or EAGLE-3 head."""

    def __init__(self, head: Head, rotations: Rotations, depths: int, device: torch.device) -> None:
        self._head, self._rotations, self._depths, self._device = head, rotations, depths, device

    def stored(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        return parameters

    def every(self, answers: list[Answer], depths: int) -> Iterator[Tensor]:
        """As `unroll`."""
        return unroll(self._head, self._rotations, answers, depths, self._device)

    def sampled(self, answers: list[Answer], rng: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
        """For each depth: rows of the answers' `choices`, and the normed states that guess them."""
        places = torch.cat([torch.arange(len(answer.choices)) for answer in answers])
        for depth, states in enumerate(self.every(answers, self._depths)):
            yield places > depth, self._head.normed(states)


def unroll(
    head: Head, rotations: Rotations, answers: list[Answer], depths: int, device: torch.device
) -> Iterator[Tensor]:
    """For each depth, the states that guess each answer's tokens from number `depth + 1` on.

    Every answer must have more than `depths` tokens.
    """
    spec = head.config.attention
    attention = MaskedAttention(spec.cache)
    roots: list[list[Tensor]] = [[] for _ in answers]  # of each answer's rows, by depth
    states = head.states(torch.cat([answer.features[:-1] for answer in answers]).to(device).float())
    for depth in range(depths):
        slots = [range(a.start + depth if depth else 1, len(a.tokens) - 1) for a in answers]
        attention.rows, attention.visible = [*map(len, slots)], []
        for its, own in zip(roots, slots, strict=True):
            its.append(torch.arange(own.start - depth, own.stop - depth, device=device))
            (trunk, *chains), root = its, its[-1][:, None]
            attention.visible.append(torch.cat([trunk <= root, *(c == root for c in chains)], 1))
        tokens = torch.cat(
            [a.tokens[own.start : own.stop] for a, own in zip(answers, slots, strict=True)]
        )
        rotated = rotations.at([slot for own in slots for slot in own])
        segment = Segment(len(tokens), {spec.rope: rotated}, {spec.cache.group: attention})
        after = head.step([segment], head.embeddings.embed(tokens.tolist()), states)
        guessing = [
            rows[a.start + depth - own.start :]
            for rows, a, own in zip(torch.split(after, attention.rows), answers, slots, strict=True)
        ]
        yield torch.cat(guessing)
        states = torch.cat([rows[:-1] for rows in guessing])
