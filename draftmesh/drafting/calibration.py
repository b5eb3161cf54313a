from collections import defaultdict

_PRIOR = 0.9  # how far a model's own confidence is believed at first
_PRIOR_WEIGHT = 4  # in expected hits
_MEMORY = 0.998  # the weight of a kind's earlier guesses
_SUREST = 0.98

Kind = tuple[bool, bool, int]  # sampled; the model's first choice; the fifth that its share is in


def kind_of(sampled: bool, first: bool, share: float) -> Kind:
    return sampled, first, min(4, int(5 * share))


class Calibration:
    """Learns how often a model's guesses come true, by how sure the model is of them.

    A share is a guess's probability among the model's leading choices, under the request's noise.
    """

    def __init__(self) -> None:
        self.first_choice = 0.7  # how often that is right, whatever its share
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
