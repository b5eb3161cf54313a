"""Turns the lookups' evidence into each token's probability of being the next."""

import math

Evidence = list[tuple[int, str, float]]  # a token, a feature that speaks for it, and its value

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
    """A softmax over the candidates and "none of them", which learns from a tenant's answers."""

    def __init__(self) -> None:
        self._weights = dict(_PRIOR)

    def probabilities(self, evidence: Evidence) -> dict[int, float]:
        weights = self._weights
        scores = {token: weights["bias"] for token, _, _ in evidence}
        for token, feature, value in evidence:
            scores[token] += weights[feature] * value
        top = max([0, *scores.values()])
        odds = {token: math.exp(score - top) for token, score in scores.items()}
        total = math.exp(-top) + sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def learn(self, evidence: Evidence, outcome: int) -> None:
        estimates = self.probabilities(evidence).items()
        errors = {token: (token == outcome) - estimate for token, estimate in estimates}
        self._weights["bias"] += _LEARNING_RATE * sum(errors.values())
        for token, feature, value in evidence:
            self._weights[feature] += _LEARNING_RATE * errors[token] * value
