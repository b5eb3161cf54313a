import math
from collections import defaultdict
from collections.abc import Mapping

from draftmesh.drafting.ranker import Evidence, Ranker

_PRIOR = 0.9  # initial ratio of actual to predicted acceptance
_PRIOR_WEIGHT = 4  # in expected hits
_MEMORY = 0.998  # decay of a kind's counts, per observation
_SUREST = 0.98
# How a model's estimates are weighed against the lookups'. Fitted to SmolLM2's pair.
_WITH_LOOKUPS = {"bias": 0.1, "model": 0.85, "unranked": -3.5, "lookup": 2.7}

Kind = tuple[bool, bool, int]  # temperature > 0; is the top choice; the share's quintile
Candidate = tuple[int, Kind, float]  # a token, its kind, and its share


def candidates(tokens: list[int], shares: list[float], sampled: bool) -> list[Candidate]:
    """Of a model's choices, best first. Those that are forbidden or NaN are left out."""
    return [
        (token, (sampled, not place, min(4, int(5 * share))), share)
        for place, (token, share) in enumerate(zip(tokens, shares, strict=False))
        if share > 0
    ]


def joint_evidence(model: Mapping[int, float], lookups: Mapping[int, float]) -> Evidence:
    """From each one's acceptance probabilities, for `Calibration.with_lookups`."""
    rest = max(1 - _SUREST, 1 - sum(model.values()))
    evidence = [(token, "model", math.log(max(1e-4, p) / rest)) for token, p in model.items()]
    for token, p in lookups.items():
        evidence.append((token, "lookup", p**0.5))
        if token not in model:
            evidence.append((token, "unranked", 1))
    return evidence


class Calibration:
    """Maps a draft model's confidence to an acceptance probability, learned from outcomes.

    A `share` is a token's probability among the model's top choices, with the request's Gumbel
    noise added. Outcomes are counted separately for each `Kind` of guess.
    """

    def __init__(self, first_choice: float) -> None:
        self.first_choice = first_choice  # moving acceptance rate of the model's top choice
        self.with_lookups = Ranker(_WITH_LOOKUPS)
        self._hits: dict[Kind, float] = defaultdict(float)
        self._expected: dict[Kind, float] = defaultdict(float)

    def acceptance(self, kind: Kind, share: float) -> float:
        hits = self._hits[kind] + _PRIOR * _PRIOR_WEIGHT
        return min(_SUREST, share * hits / (self._expected[kind] + _PRIOR_WEIGHT))

    def record(self, kind: Kind, share: float, hit: bool) -> None:
        self._hits[kind] = _MEMORY * self._hits[kind] + hit
        self._expected[kind] = _MEMORY * self._expected[kind] + share
        if kind[1]:
            self.first_choice += 5 * (1 - _MEMORY) * (hit - self.first_choice)
