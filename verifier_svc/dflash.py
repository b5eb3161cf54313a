"""Drafts with a DFlash head: one pass gives a distribution for each depth of a tree."""

import torch
from torch import Tensor

from draftmesh.drafting.tree import ROOT
from draftmesh.drafting.tree_builder import TreeBuilder, grow
from draftmesh.model.checkpoint.dflash import DFlashSpec
from draftmesh_kernels import Span
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.target import Target


class BlockDrafting:
    def __init__(self, target: Target, spec: DFlashSpec) -> None:
        self._target, self._spec = target, spec

    def run(
        self, features: dict[Sequence, tuple[Chunk, Tensor]], builders: dict[Sequence, TreeBuilder]
    ) -> None:
        """Adds the committed positions to the head's cache, and grows the builders' trees."""
        contexts = [
            Span(sequence.table.blocks, chunk.start, chunk.committed, rank=sequence.dp_rank)
            for sequence, (chunk, _) in features.items()
        ]
        self._target.dflash_store(torch.cat([rows for _, rows in features.values()]), contexts)
        blocks = {s: span for s, builder in builders.items() if (span := self._block(s, builder))}
        if not blocks:
            return
        logits = self._target.dflash_logits([s.tokens[-1] for s in blocks], [*blocks.values()])
        depths = [span.end - span.start - self._spec.first_guess for span in blocks.values()]
        owners = [builders[sequence] for sequence in blocks]
        by_depth = dict(zip(owners, torch.split(logits, depths), strict=True))
        nothing = torch.full_like(logits[0], -torch.inf)

        def logits_after(growing: list[TreeBuilder]) -> Tensor:
            rows = []
            for builder in growing:
                own, depths = by_depth[builder], builder.tree.depths()
                afters = (0 if node == ROOT else depths[node] for node in builder.frontier)
                rows += [own[depth] if depth < len(own) else nothing for depth in afters]
            return torch.stack(rows)

        grow(owners, logits_after, self._target.kernels)

    def _block(self, sequence: Sequence, builder: TreeBuilder) -> Span | None:
        """As in vLLM, it is cut to the budget. None if the pool has no slot for a guess."""
        blocks, anchor, spec = sequence.table.blocks, len(sequence.tokens) - 1, self._spec
        free = len(blocks) * self._target.block_size - anchor
        rows = min(spec.block_size, spec.first_guess + builder.budget.tokens, free)
        if rows <= spec.first_guess:
            return None
        return Span(blocks, anchor, anchor + rows, rank=sequence.dp_rank)
