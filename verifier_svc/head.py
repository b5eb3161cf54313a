"""Drafts with a head, and keeps its KV cache in step with the target's."""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from draftmesh.drafting.calibration import Calibration
from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.drafting.tree_builder import TreeBuilder, grow
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import Sampler
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import take
from verifier_svc.dflash import BlockDrafting
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.target import PoolBlock, Target


class HeadDrafter:
    def __init__(
        self, target: Target, source: str, sampler_of: Callable[[Sequence], Sampler]
    ) -> None:
        self._target, self._source, self._sampler_of = target, source, sampler_of
        dflash = target.head and target.head.config.dflash
        self._drafting = BlockDrafting(target, dflash) if dflash else StepwiseDrafting(target)
        self._calibration = Calibration()
        # The last round's trees, kept to calibrate on what was accepted.
        self._builders: WeakKeyDictionary[Sequence, TreeBuilder] = WeakKeyDictionary()

    def step(
        self, features: dict[Sequence, tuple[Chunk, Tensor]], budgets: dict[Sequence, Budget]
    ) -> dict[Sequence, Tree]:
        """Updates the head's cache, and drafts a tree for each sequence that has a budget.

        `features` has the target's hidden states for each chunk's committed tokens.
        """
        builders = {}
        for sequence in features:
            if last := self._builders.pop(sequence, None):
                last.learn(sequence.tokens)
            slots = len(sequence.table.blocks) * self._target.block_size - len(sequence.tokens)
            with suppress(GrammarError):
                if sequence in budgets and slots >= 0:
                    sampler = self._sampler_of(sequence)
                    builders[sequence] = TreeBuilder(
                        sequence.request,
                        sampler,
                        budgets[sequence],
                        slots,
                        self._source,
                        self._calibration,
                    )
        self._drafting.run(features, builders)
        self._builders.update(builders)
        return {
            sequence: builder.tree.within(builder.budget) for sequence, builder in builders.items()
        }


class StepwiseDrafting:
    """For MTP and EAGLE-3, which make a pass for each depth of a tree."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def run(
        self, features: dict[Sequence, tuple[Chunk, Tensor]], builders: dict[Sequence, TreeBuilder]
    ) -> None:
        states = self._catch_up(features, builders)
        self._grow({builder: sequence for sequence, builder in builders.items()}, states)

    def _catch_up(
        self, features: dict[Sequence, tuple[Chunk, Tensor]], drafting: dict[Sequence, TreeBuilder]
    ) -> list[Tensor]:
        """Runs the head over the newly committed tokens, which writes their KV.

        For sequences in `drafting` it also runs the token just sampled, and returns the head's
        hidden state after it: the root of the draft.
        """
        size, row = self._target.block_size, 0
        recalled: list[PoolBlock] = []
        kept: dict[PoolBlock, int] = {}
        tokens: list[int] = []
        inputs: list[int] = []  # indices into the result of `swap_states`
        spans, lasts = [], []
        for index, (sequence, (chunk, _)) in enumerate(features.items()):
            blocks, start, end = sequence.table.blocks, chunk.start, chunk.committed
            recalled.append((sequence.dp_rank, blocks[max(0, start - 1) // size]))
            kept |= {
                (sequence.dp_rank, blocks[at // size]): row + at - start for at in range(start, end)
            }
            before = [index, *range(len(features) + row, len(features) + row + end - start)]
            row += end - start
            if slots := range(max(1, start), end + (sequence in drafting)):
                spans.append(Span(blocks, slots.start, slots.stop, rank=sequence.dp_rank))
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

    def _grow(self, owners: dict[TreeBuilder, Sequence], roots: list[Tensor]) -> None:
        after = {(builder, ROOT): state for builder, state in zip(owners, roots, strict=True)}

        def logits_after(builders: list[TreeBuilder]) -> Tensor:
            if not builders[0].computed:
                return self._target.head_logits(torch.stack(roots))
            nodes = [(builder, node) for builder in builders for node in builder.new]
            spans = [
                Span(
                    owners[g].table.blocks,
                    g.length + g.new.start,
                    g.length + g.new.stop,
                    g.computed.parents,
                    owners[g].dp_rank,
                )
                for g in builders
            ]
            tokens = [builder.computed.tokens[node] for builder, node in nodes]
            before = torch.stack(
                [after[builder, builder.computed.parents[node]] for builder, node in nodes]
            )
            states = self._target.head_forward(tokens, before, spans)
            after.update(zip(nodes, states, strict=True))
            return self._target.head_logits(states)

        grow(list(owners), logits_after, self._target.kernels)
