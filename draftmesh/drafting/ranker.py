"""Turns evidence into each token's probability of being the next."""

from math import exp

Evidence = list[tuple[int, str, float]]  # a token, a feature that speaks for it, and its value

_LEARNING_RATE = 0.02


class Ranker:
    """A softmax over the candidates and "none of them", which learns from a tenant's answers."""

    def __init__(self, prior: dict[str, float]) -> None:
        """`prior` has each feature's first weight, and a `bias`."""
        self._weights = dict(prior)

    def probabilities(self, evidence: Evidence) -> dict[int, float]:
        weights, bias = self._weights, self._weights["bias"]
        scores: dict[int, float] = {}
        for token, feature, value in evidence:
            scores[token] = scores.get(token, bias) + weights[feature] * value
        top = max([0, *scores.values()])
        total = exp(-top)
        for token, score in scores.items():
            scores[token] = odds = exp(score - top)
            total += odds
        for token, odds in scores.items():
            scores[token] = odds / total
        return scores

    def learn(self, evidence: Evidence, outcome: int) -> None:
        estimates = self.probabilities(evidence).items()
        errors = {token: (token == outcome) - estimate for token, estimate in estimates}
        self._weights["bias"] += _LEARNING_RATE * sum(errors.values())
        for token, feature, value in evidence:
            self._weights[feature] += _LEARNING_RATE * errors[token] * value
