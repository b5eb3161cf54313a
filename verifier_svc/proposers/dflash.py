"""`dflash` and `dspark`: heads whose one pass gives a row of logits for each depth of a tree."""

from collections import abc
from itertools import accumulate, islice
from typing import Any, cast

import torch
from torch import Tensor

from draftmesh.drafting.expansions import Expansions
from draftmesh.drafting.grower import Guesser
from draftmesh.drafting.model_proposer import Batch, top_choices
from draftmesh.drafting.proposer import Ask
from draftmesh.drafting.shortlist import OutputLayer, Shortlist
from draftmesh.drafting.tree import Choices, Path
from draftmesh.model.heads import DFlash
from draftmesh.sampling.sampler import Sampler
from draftmesh_kernels import Span
from draftmesh_kernels.interface import max_uncommitted_rows
from verifier_svc.proposers import Context
from verifier_svc.proposers.companion import CompanionProposer
from verifier_svc.runner import Output
from verifier_svc.sequence import Sequence
from verifier_svc.target import Companion, Target, on_all_ranks


class DFlashModel(Companion):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert isinstance(target.head, DFlash) and target.head.config.dflash
        self._head, self.spec = target.head, target.head.config.dflash
        self.config, self.correction = target.head.config, target.head.correction

    def map(self, regions: list[Tensor]) -> bool:
        self._cache = self._head.passes.cache(regions[0], self._target.block_size)
        self._head.record(self._cache, self._target.options.max_num_seqs)
        return self._cache.trees

    @on_all_ranks
    def store(self, features: Tensor, spans: list[Span]) -> None:
        self._head.store(features, self._target.local_spans(spans), self._cache)
        self._target.wait_for_all_ranks()

    @on_all_ranks
    def logits(
        self, anchors: list[int], spans: list[Span], output: OutputLayer | None = None
    ) -> abc.Sequence[Any] | Tensor:
        """For each depth of each block: its logits, or what a correction makes them from."""
        states = self._head.forward(anchors, self._target.local_spans(spans), self._cache)
        logits = (output or self._head.logits)(states)
        return self.correction.by_depth(states, logits) if self.correction else logits


class _ByDepth(Expansions[Sequence]):
    def clear(self) -> None:
        super().clear()
        self.logits: Any = ()  # see `DFlashModel.logits`
        self.shared_choices: list[Choices] = []  # by depth, where a path cannot change them

    def choices_after(self, path: Path) -> Choices | None:
        if len(path) >= len(self.logits):
            return [], []
        return self.shared_choices[len(path)] if self.shared_choices else self.choices.get(path)


class DFlashProposer(CompanionProposer[DFlashModel]):
    name, companion = "dflash", DFlashModel
    expansions_class = _ByDepth
    cost_shares = (0.001, 0.001)  # a node needs no pass, only its sampling

    @classmethod
    def create(cls, context: Context) -> list["DFlashProposer"]:
        model = cast(DFlashModel, context.target.companions[cls.companion.__name__])
        proposer = (_CorrectedProposer if model.correction else cls)(context)
        proposer.name = model.config.kind
        own, target = model.config.block, context.target.model
        scales = {(each.logit_scale, each.logit_cap) for each in (own, target.config)}
        if not model.config.draft_vocab_size and len(scales) == 1:  # its logits are the target's
            proposer._shortlist = Shortlist.if_it_pays(target, own)
        return [proposer]

    def observe(self, outputs: list[Output], asks: list[Ask[Sequence]]) -> None:
        """Adds the committed positions to the head's cache, which lies in the target's blocks."""
        contexts = [
            Span(each.sequence.table.blocks, each.start, each.committed, rank=each.sequence.dp_rank)
            for each in (output.chunk for output in outputs)
            if each.committed > each.start  # a prompt that is only scored leaves its last token
        ]
        self._model.store(torch.cat([output.committed_features for output in outputs]), contexts)

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        drafting = self._begin_rounds(asks)
        most = self._model.spec.block_size
        if drafting and self._kernels.asynchronous:  # a GPU has reserved logits for so many
            rows = max_uncommitted_rows(self._context.options.max_num_seqs)
            most = max(1, rows // len(drafting) - 1)
        if blocks := {each: span for each in drafting if (span := self._block(each, most))}:
            anchors = [each.sequence.tokens[-1] for each in blocks]
            depths = [s.end - s.start - self._model.spec.first_guess for s in blocks.values()]
            output = self._short_output(dict(zip(blocks, map(range, depths), strict=True)))
            logits = self._model.logits(anchors, [*blocks.values()], output)
            for each, depth, end in zip(blocks, depths, accumulate(depths), strict=True):
                cast(_ByDepth, each).logits = logits[end - depth : end]
            self._rank({each: drafting[each] for each in blocks}, deadline)

    def _rank(
        self, drafting: dict[Expansions[Sequence], list[Guesser]], deadline: float | None
    ) -> None:
        """Where a path cannot change its node's choices, all depths cost one wait for a GPU."""
        shared = [cast(_ByDepth, each) for each in drafting if not each.sampler(()).reads_tokens]
        if shared:
            samplers: list[Sampler] = []
            for each in shared:
                later = [0] * (len(each.logits) - 1)
                samplers += accumulate(later, Sampler.after, initial=each.sampler(()))
            logits = torch.cat([each.logits for each in shared])
            ranked = iter(top_choices(samplers, logits, self._kernels))
            for each in shared:
                each.shared_choices = list(islice(ranked, len(each.logits)))
        self._run_passes({e: others for e, others in drafting.items() if e not in shared}, deadline)

    def _block(self, expansions: Expansions[Sequence], most_guesses: int) -> Span | None:
        """As in vLLM, it is cut to the budget. None if the pool has no slot for a guess."""
        assert expansions.budget
        sequence, spec = expansions.sequence, self._model.spec
        anchor, slots = len(sequence.tokens) - 1, expansions.max_nodes + 1
        guesses = min(most_guesses, expansions.budget.tokens)
        rows = min(spec.block_size, spec.first_guess + guesses, slots)
        if rows <= spec.first_guess:
            return None
        return Span(sequence.table.blocks, anchor, anchor + rows, rank=sequence.dp_rank)

    def _logits(self, batch: Batch[Sequence]) -> Tensor:
        return torch.stack(
            [cast(_ByDepth, each).logits[len(path)] for each in batch for path in batch[each]]
        )


class _CorrectedProposer(DFlashProposer):
    """A node's choices depend on its own token, so each depth takes a small pass of its own."""

    def _rank(
        self, drafting: dict[Expansions[Sequence], list[Guesser]], deadline: float | None
    ) -> None:
        self._run_passes(drafting, deadline)

    def _logits(self, batch: Batch[Sequence]) -> Tensor:
        assert self._model.correction
        rows = [(cast(_ByDepth, each), path) for each in batch for path in batch[each]]
        return self._model.correction.logits(
            [each.logits[len(path)] for each, path in rows],
            [path[-1] if path else each.sequence.tokens[-1] for each, path in rows],
        )
