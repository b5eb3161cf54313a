"""`sibling:MODEL`: a draft model in the verifier's own process.

A round needs no message, and the lookups draft for it. It loads after the start, and its cache is
private, so no pool has to be planned for it.
"""

from collections import abc
from typing import Any, cast

from draftmesh.config.drafters import SIBLING
from draftmesh.drafting.grower import Guess
from draftmesh.drafting.proposer import Ask, Proposer
from draftmesh.drafting.proposers.draft_model.loading import load_private
from draftmesh.drafting.proposers.draft_model.proposer import DraftModel
from draftmesh.drafting.tree import Path
from draftmesh.errors import DraftmeshError
from verifier_svc.proposers import Context
from verifier_svc.sequence import Sequence


class SiblingProposer(Proposer[Sequence]):
    name, runs_model, prefills = DraftModel.name, True, True

    def __init__(self, context: Context) -> None:
        options, target = context.options, context.target
        [name] = options.drafters.arguments(SIBLING)
        if target.kernels.asynchronous:
            raise DraftmeshError(f"a sibling drafts only on a CPU; give --drafter model:{name}")
        self._samplers = context.runner.samplers
        waits = options.draft_timeout == "none" and not options.chosen_by_auto

        def load() -> DraftModel:
            model, cache, tokens = load_private(name, target.checkpoint, target.settings)
            share = model.config.weights_read(1) / target.model.config.weights_read(1)
            cost = context.cost.scaled(share, share)  # until its own is learnt
            return DraftModel(model, cache, tokens, cost, self._samplers.factory)

        self._loading = target.drafting_model(name, load, waits)
        self._open: dict[Sequence, DraftModel] = {}  # those that it has been asked about

    @classmethod
    def create(cls, context: Context) -> list["SiblingProposer"]:
        return [cls(context)]

    def drafts_for(self, sequence: Sequence) -> bool:
        return self._loading.result() is not None and not self._samplers.has_own_lexer(sequence)

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        if model := self._open.get(sequence):
            model.advance(sequence, new_tokens)

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        model = self._loading.result()
        assert model
        for sequence in (ask.sequence for ask in asks if ask.sequence not in self._open):
            model.open(sequence)
            self._open[sequence] = model
        its = [Ask(a.sequence, a.budget, [p for p in a.proposers if p is not self]) for a in asks]
        model.prepare(cast(list[Ask[Any]], its), deadline)
        for ask, answered in zip(asks, its, strict=True):
            ask.prefill_ns = answered.prefill_ns

    def guess(self, sequence: Sequence, path: Path) -> abc.Sequence[Guess]:
        model = self._open.get(sequence)
        return model.guess(sequence, path) if model else ()

    def close(self, sequence: Sequence) -> None:
        if model := self._open.pop(sequence, None):
            model.close(sequence)
