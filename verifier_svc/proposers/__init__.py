"""The drafting methods that compute with the target's hidden states, weights or cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from draftmesh.config.drafters import NONE, Service
from draftmesh.config.options import VerifierOptions
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposer import Proposer
from draftmesh.drafting.proposers.prediction import PredictionProposer
from verifier_svc.runner import Runner
from verifier_svc.sequence import Sequence
from verifier_svc.target import Target


@dataclass(frozen=True)
class Context:
    """What the verifier gives to `Proposer.create`."""

    options: VerifierOptions
    target: Target
    runner: Runner
    cost: CostModel  # of the target's passes
    reserve: Callable[[Sequence, int], int]  # see `Scheduler.reserve`


def create_proposers(context: Context) -> list[Proposer[Sequence]]:
    """A request's prediction needs no flag, so it is followed unless nothing is to draft."""
    drafters = context.options.drafters
    classes: list[Any] = [PredictionProposer, *drafters.proposer_classes(Service.VERIFIER)]
    return [] if NONE in drafters else [made for each in classes for made in each.create(context)]
