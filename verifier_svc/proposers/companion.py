from typing import Generic, Self, TypeVar, cast

from torch import Tensor

from draftmesh.drafting.model_proposer import ModelProposer
from draftmesh.drafting.tree import Path
from verifier_svc.proposers import Context
from verifier_svc.sequence import Sequence
from verifier_svc.target import Companion

Model = TypeVar("Model", bound=Companion)


class CompanionProposer(ModelProposer[Sequence], Generic[Model]):
    """Drives a model beside the target. Its nodes take the slots after the sequence's tokens."""

    companion: type[Model]
    cost_shares: tuple[float, float]  # see `CostModel.scaled`; until its own cost is learnt

    def __init__(self, context: Context) -> None:
        target, cost = context.target, context.cost.scaled(*self.cost_shares)
        super().__init__(target.kernels, context.runner.samplers, cost)
        self._model = cast(Model, target.companions[self.companion.__name__])
        self._context = context

    @classmethod
    def create(cls, context: Context) -> list[Self]:
        return [cls(context)]

    def _reserve(self, sequence: Sequence, nodes: int) -> int:
        # A step that left the sequence out may have taken its nodes' slots.
        self._expansions[sequence].clear()
        return self._context.reserve(sequence, nodes) if sequence.is_decoding else -1


class StatefulProposer(CompanionProposer[Model]):
    """For a head whose input at a node is its own state after the node's parent."""

    stages_guesses = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # After each computed node, until the sequence advances. `observe` begins them.
        self._states: dict[Sequence, dict[Path | None, Tensor]] = {}

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        super().advance(sequence, new_tokens)
        self._states.pop(sequence, None)

    def close(self, sequence: Sequence) -> None:
        super().close(sequence)
        self._states.pop(sequence, None)

    def _reserve(self, sequence: Sequence, nodes: int) -> int:
        return super()._reserve(sequence, nodes) if sequence in self._states else -1
