"""Keeps the head's cache in step with the target's, and drafts with it."""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from draftmesh.drafting.calibration import Calibration
from draftmesh.drafting.growth import Growth, grow
from draftmesh.models.rows import take
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import Sampler
from draftmesh.tree import ROOT, Tree
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels import Span
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.target import Place, Target


class HeadDrafter:
    def __init__(
        self, target: Target, source: str, sampler_of: Callable[[Sequence], Sampler]
    ) -> None:
        self._target, self._source, self._sampler_of = target, source, sampler_of
        self._calibration = Calibration()
        self._growths: WeakKeyDictionary[Sequence, Growth] = WeakKeyDictionary()  # the last round's

    def step(
        self, features: dict[Sequence, tuple[Chunk, Tensor]], budgets: dict[Sequence, Budget]
    ) -> dict[Sequence, Tree]:
        """Takes the target's features of each chunk's committed slots, and drafts."""
        growths = {}
        for sequence in features:
            if last := self._growths.pop(sequence, None):
                last.learn(sequence.tokens)
            slots = len(sequence.table.blocks) * self._target.block_size - len(sequence.tokens)
            with suppress(GrammarError):
                if sequence in budgets and slots >= 0:
                    sampler = self._sampler_of(sequence)
                    growths[sequence] = Growth(
                        sequence.request,
                        sampler,
                        budgets[sequence],
                        slots,
                        self._source,
                        self._calibration,
                    )
        states = self._catch_up(features, growths)
        self._grow({growth: sequence for sequence, growth in growths.items()}, states)
        self._growths.update(growths)
        return {sequence: growth.tree.within(growth.budget) for sequence, growth in growths.items()}

    def _catch_up(
        self, features: dict[Sequence, tuple[Chunk, Tensor]], drafting: dict[Sequence, Growth]
    ) -> list[Tensor]:
        """Writes the committed slots, and those of the last tokens of sequences that draft.

        Returns the states after these last tokens.
        """
        size, row = self._target.block_size, 0
        recalled: list[Place] = []
        kept: dict[Place, int] = {}
        tokens: list[int] = []
        inputs: list[int] = []  # rows of the swapped states
        spans, lasts = [], []
        for index, (sequence, (chunk, _)) in enumerate(features.items()):
            blocks, start, end = sequence.table.blocks, chunk.start, chunk.committed
            recalled.append((sequence.home, blocks[max(0, start - 1) // size]))
            kept |= {
                (sequence.home, blocks[at // size]): row + at - start for at in range(start, end)
            }
            before = [index, *range(len(features) + row, len(features) + row + end - start)]
            row += end - start
            if slots := range(max(1, start), end + (sequence in drafting)):
                spans.append(Span(blocks, slots.start, slots.stop, rank=sequence.home))
                tokens += sequence.tokens[slots.start : slots.stop]
                inputs += before[slots.start - start : slots.stop - start]
            if sequence in drafting:
                lasts.append(len(tokens) - 1)
        states = self._target.swap_states(
            torch.cat([rows for _, rows in features.values()]), recalled, kept
        )
        if spans:
            states = self._target.head_forward(tokens, take(states, inputs), spans)
        return [states[last] for last in lasts]

    def _grow(self, owners: dict[Growth, Sequence], roots: list[Tensor]) -> None:
        after = {(growth, ROOT): state for growth, state in zip(owners, roots, strict=True)}

        def logits_after(growths: list[Growth]) -> Tensor:
            if not growths[0].computed:
                return self._target.head_logits(torch.stack(roots))
            nodes = [(growth, node) for growth in growths for node in growth.new]
            spans = [
                Span(
                    owners[g].table.blocks,
                    g.length + g.new.start,
                    g.length + g.new.stop,
                    g.computed.parents,
                    owners[g].home,
                )
                for g in growths
            ]
            tokens = [growth.computed.tokens[node] for growth, node in nodes]
            before = torch.stack(
                [after[growth, growth.computed.parents[node]] for growth, node in nodes]
            )
            states = self._target.head_forward(tokens, before, spans)
            after.update(zip(nodes, states, strict=True))
            return self._target.head_logits(states)

        grow(list(owners), logits_after, self._target.kernels)
