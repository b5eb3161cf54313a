"""`assistant`: Gemma 4's drafter, which makes a pass for each depth and has no cache of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from draftmesh.drafting.model_proposer import Batch
from draftmesh.drafting.proposer import Ask
from draftmesh.drafting.shortlist import OutputLayer, Shortlist
from draftmesh.model.heads.assistant import Assistant, WholeOutput
from draftmesh_kernels import NO_ADAPTER, Span
from verifier_svc.proposers import Context
from verifier_svc.proposers.companion import StatefulProposer
from verifier_svc.runner import Output
from verifier_svc.sequence import Sequence
from verifier_svc.target import Companion, Target, on_all_ranks, span_of


class AssistantModel(Companion):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert isinstance(target.head, Assistant)
        self.head = target.head

    def map(self, regions: list[Tensor]) -> bool:
        self._cache = self._target.view_for(self.head.passes)
        return True  # its rows attend to no node

    @on_all_ranks
    def forward(
        self, tokens: list[int], states: Tensor, spans: list[Span], output: OutputLayer | None
    ) -> tuple[Tensor, Tensor]:
        """The logits and the states after the tokens."""
        own = self._target.local_spans(spans)
        normed, states = self.head.forward(tokens, states, own, self._cache)
        return (output or self.head.output.logits)(normed), states


class AssistantProposer(StatefulProposer[AssistantModel]):
    name, companion, cost_shares = "assistant", AssistantModel, (0.03, 0.03)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if isinstance(output := self._model.head.output, WholeOutput):
            self._shortlist = Shortlist.if_it_pays(output, output.config)

    def observe(self, outputs: list[Output], asks: list[Ask[Sequence]]) -> None:
        asked = {ask.sequence for ask in asks}
        if drafting := [each for each in outputs if each.sequence in asked and each.new_tokens]:
            features = torch.stack([each.committed_features[-1] for each in drafting])
            for each, state in zip(drafting, self._model.head.states(features), strict=True):
                self._states[each.sequence] = {None: state}  # None stands for the root's parent

    def _reserve(self, sequence: Sequence, nodes: int) -> int:
        """Its nodes take no slots."""
        return nodes if super()._reserve(sequence, 0) >= 0 else -1

    def _logits(self, batch: Batch[Sequence]) -> Tensor:
        rows = [(each.sequence, path) for each in batch for path in batch[each]]
        tokens, before, spans = [], [], []
        for sequence, path in rows:
            end = len(sequence.tokens)
            tokens.append(path[-1] if path else sequence.tokens[-1])
            before.append(self._states[sequence][path[:-1] if path else None])
            spans.append(replace(span_of(sequence, end - 1, end), adapter=NO_ADAPTER))
        output = self._short_output(batch)
        logits, after = self._model.forward(tokens, torch.stack(before), spans, output)
        for (sequence, path), state in zip(rows, after, strict=True):
            self._states[sequence][path] = state
        return logits
