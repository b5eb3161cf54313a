"""Turns evidence into each token's probability of being the next."""

import math

Evidence = list[tuple[int, str, float]]  # a token, a feature that speaks for it, and its value

_LEARNING_RATE = 0.02


class Ranker:
    """A softmax over the candidates and "none of them", which learns from a tenant's answers."""

    def __init__(self, prior: dict[str, float]) -> None:
        """`prior` has each feature's first weight, and a `bias`."""
        self._weights = dict(prior)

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
