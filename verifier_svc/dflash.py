"""Drafts with a DFlash head: one pass gives a distribution for each depth of a tree."""

from itertools import accumulate, islice

import torch
from torch import Tensor

from draftmesh.drafting.tree import ROOT
from draftmesh.drafting.tree_builder import TreeBuilder, grow, top_choices
from draftmesh.model.checkpoint.dflash import DFlashSpec
from draftmesh.sampling.sampler import Sampler
from draftmesh_kernels import Kernels, Span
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
            if chunk.committed > chunk.start  # a prompt that is only scored leaves its last token
        ]
        self._target.dflash_store(torch.cat([rows for _, rows in features.values()]), contexts)
        blocks = {s: span for s, builder in builders.items() if (span := self._block(s, builder))}
        if not blocks:
            return
        logits = self._target.dflash_logits([s.tokens[-1] for s in blocks], [*blocks.values()])
        depths = [span.end - span.start - self._spec.first_guess for span in blocks.values()]
        owners = [builders[sequence] for sequence in blocks]
        grow_by_depth(
            dict(zip(owners, torch.split(logits, depths), strict=True)), self._target.kernels
        )

    def _block(self, sequence: Sequence, builder: TreeBuilder) -> Span | None:
        """As in vLLM, it is cut to the budget. None if the pool has no slot for a guess."""
        blocks, anchor, spec = sequence.table.blocks, len(sequence.tokens) - 1, self._spec
        free = len(blocks) * self._target.block_size - anchor
        rows = min(spec.block_size, spec.first_guess + builder.budget.tokens, free)
        if rows <= spec.first_guess:
            return None
        return Span(blocks, anchor, anchor + rows, rank=sequence.dp_rank)


def grow_by_depth(logits: dict[TreeBuilder, Tensor], kernels: Kernels) -> None:
    """Grows each tree from a row of logits for each depth, which all nodes there share."""
    walked = [builder for builder in logits if builder.sampler(ROOT).reads_tokens]
    if others := {builder: rows for builder, rows in logits.items() if builder not in walked}:
        _grow_at_once(others, kernels)

    def logits_after(builders: list[TreeBuilder]) -> Tensor:
        nothing = torch.full_like(logits[builders[0]][0], -torch.inf)
        return torch.stack(
            [
                logits[builder][depth] if depth < len(logits[builder]) else nothing
                for builder in builders
                for _, depth in _frontier(builder)
            ]
        )

    grow(walked, logits_after, kernels)


def _grow_at_once(logits: dict[TreeBuilder, Tensor], kernels: Kernels) -> None:
    """Where a node's path cannot change its choices, all depths cost one wait for the device."""
    samplers: list[Sampler] = []
    for builder, rows in logits.items():
        samplers += accumulate([0] * (len(rows) - 1), Sampler.after, initial=builder.sampler(ROOT))
    ranked = iter(top_choices(samplers, torch.cat([*logits.values()]), kernels))
    for builder, rows in logits.items():
        choices, growing = list(islice(ranked, len(rows))), True
        while growing:
            for node, depth in _frontier(builder):
                if depth < len(choices):
                    builder.add_children(node, *choices[depth])
            growing = builder.advance(pass_ns=0)


def _frontier(builder: TreeBuilder) -> list[tuple[int, int]]:
    """Its nodes, and their depths."""
    return [(node, builder.sampler(node).length - builder.length) for node in builder.frontier]
