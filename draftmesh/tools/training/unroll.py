"""Runs a head as drafting would from every position of some answers at once.

Depth 0 reads the target's states. Each later depth reads the head's own, and attends to the
committed slots up to its root and to its own chain, with the answer's tokens as the guesses.
"""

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


class _Attention:
    """For a head of one layer. `roots` has, for each answer and depth so far, the rows' roots."""

    def __init__(self, cache: CacheSpec, answers: int) -> None:
        self._cache = cache
        self.roots: list[list[Tensor]] = [[] for _ in range(answers)]
        self._pairs: list[list[Tensor]] = [[] for _ in range(answers)]  # keys and values

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        cache = self._cache
        sizes = [cache.heads, cache.kv_heads, cache.kv_heads]
        queries, keys, values = torch.split(qkv.view(len(qkv), -1, cache.head_dim), sizes, 1)
        pairs = torch.stack([rotate(keys, rotations), values], 1)
        for held, new in zip(self._pairs, self._by_answer(pairs), strict=True):
            held.append(new)
        return rotate(queries, rotations)

    def store_latents(self, layer: int, keys: Tensor) -> None:
        raise TypeError("a trained head has ordinary attention, whatever its target has")

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        results = []
        for own, (trunk, *chains), pairs in zip(
            self._by_answer(queries), self.roots, self._pairs, strict=True
        ):
            roots = (chains or [trunk])[-1][:, None]
            visible = torch.cat([trunk <= roots, *(chain == roots for chain in chains)], 1)
            keys, values = torch.cat(pairs).permute(1, 2, 0, 3)[:, None]
            mixed = functional.scaled_dot_product_attention(
                own.transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
            )
            results.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def _by_answer(self, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.split(rows, [len(roots[-1]) for roots in self.roots])


def unroll(
    head: Head, rotations: Rotations, answers: list[Answer], depths: int, device: torch.device
) -> Iterator[Tensor]:
    """For each depth, the states that guess each answer's tokens from number `depth + 1` on.

    Every answer must have more than `depths` tokens.
    """
    spec = head.config.block.layers[0].attention
    attention = _Attention(spec.cache, len(answers))
    states = head.states(torch.cat([answer.features[:-1] for answer in answers]).to(device).float())
    for depth in range(depths):
        slots = [range(a.start + depth if depth else 1, len(a.tokens) - 1) for a in answers]
        for roots, own in zip(attention.roots, slots, strict=True):
            roots.append(torch.arange(own.start - depth, own.stop - depth, device=device))
        tokens = torch.cat(
            [a.tokens[own.start : own.stop] for a, own in zip(answers, slots, strict=True)]
        )
        rotated = rotations.at([slot for own in slots for slot in own])
        segment = Segment(len(tokens), {spec.rope: rotated}, {spec.cache.group: attention})
        after = head.step([segment], head.embeddings.embed(tokens.tolist()), states)
        guessing = [
            rows[a.start + depth - own.start :]
            for rows, a, own in zip(
                torch.split(after, [*map(len, slots)]), answers, slots, strict=True
            )
        ]
        yield torch.cat(guessing)
        states = torch.cat([rows[:-1] for rows in guessing])
