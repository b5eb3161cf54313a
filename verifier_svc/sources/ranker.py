"""Turns the lookups' evidence into each token's chance of being the next."""

import math
from collections import defaultdict

from verifier_svc.sources.text import Evidence

_LEARNING_RATE = 0.02
# Fitted to SmolLM2-1.7B's answers. They are only where learning starts.
_PRIOR = {
    "bias": -2.7,
    **{"own 1": 1.2, "own 2": 1.1, "own 3": 0.6, "own 4": 0.6, "own 6": 1.0, "own 10": 0.3},
    **{"own 16": 0.5, "own 32": 1.0, "older 1": 1.1, "older 2": 1.1},
    **{"earlier 2": 0.0, "earlier 3": 0.1, "earlier 5": 0.8, "earlier 9": 1.2, "earlier 16": 1.0},
    **{"ranked 1": -0.1, "share 1": 0.5, "ranked 2": 0.2, "share 2": 1.0, "common": -0.1},
    "noise": 0.8,
}


class Ranker:
    """A softmax over the candidates and "none of them", which learns from every answer."""

    def __init__(self) -> None:
        self._weights = dict(_PRIOR)

    def chances(self, evidence: Evidence) -> dict[int, float]:
        weights = self._weights
        scores: dict[int, float] = defaultdict(lambda: weights["bias"])
        for token, feature, value in evidence:
            scores[token] += weights[feature] * value
        top = max([0, *scores.values()])
        odds = {token: math.exp(score - top) for token, score in scores.items()}
        total = math.exp(-top) + sum(odds.values())
        return {token: its / total for token, its in odds.items()}

    def learn(self, evidence: Evidence, outcome: int) -> None:
        errors = {token: (token == outcome) - its for token, its in self.chances(evidence).items()}
        self._weights["bias"] += _LEARNING_RATE * sum(errors.values())
        for token, feature, value in evidence:
            self._weights[feature] += _LEARNING_RATE * errors[token] * value
