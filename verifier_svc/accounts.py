"""What each source of drafts has saved and cost, in time."""

from collections import Counter
from dataclasses import dataclass

from draftmesh.drafting.tree import Tree
from verifier_svc.round import Offer, Source

# Credit, in steps' time: at first, at most, and for a probe.
_OPENING, _CEILING, _PROBE = 2, 10, 0.5
_PROBING_SHARE = 0.01  # of all time: the most that a source that never pays can waste
HOPE = 0.3  # a source's `saving` until it is known
_LEARNING_RATE = 0.01


class Account:
    """The time that a source has saved, less what it has cost.

    A source in debt is not asked until its share of the passing time has paid for a probe.
    """

    def __init__(self, step_ns: float) -> None:
        self.resumes_ns = 0.0
        self.saving = HOPE  # the share of a token's time that it has lately saved
        self._credit_ns = _OPENING * step_ns

    def record_saving(self, saved_tokens: float, tokens: int) -> None:
        """Of a step that gave `tokens`, and saved the time of `saved_tokens` net."""
        self.saving += _LEARNING_RATE * (saved_tokens - tokens * self.saving)

    def book(self, net_ns: float, step_ns: float, now_ns: float) -> None:
        net_ns = max(net_ns, -2 * step_ns)  # one stall must not count for much
        self._credit_ns = min(_CEILING * step_ns, self._credit_ns + net_ns)
        if self._credit_ns < 0:
            self.resumes_ns = now_ns + (_PROBE * step_ns - self._credit_ns) / _PROBING_SHARE
            self._credit_ns, self.saving = _PROBE * step_ns, HOPE / 2


def contributions(
    offers: dict[Source, Offer], tree: Tree, new: list[int]
) -> dict[Source, tuple[float, float]]:
    """The tokens and the rows that each source has added to a step that gave the `new` tokens.

    The lookups are nearly free, so the others share only what goes beyond the lookups' own tree.
    Where they have crowded a right guess of that tree out, their tokens are negative.
    """
    shares: dict[Source, tuple[float, float]] = dict.fromkeys(offers, (0, 0))
    tokens, rows, lost = max(0, len(new) - 1), len(tree), 0.0
    others = {s: offer.tree for s, offer in offers.items() if s != Source.LOOKUP and offer.tree}
    if lookup := offers.get(Source.LOOKUP):
        right = len(lookup.tree.path(new))
        alone = (min(tokens, right), min(rows, len(lookup.tree)))
        shares[Source.LOOKUP] = alone if others else (tokens, rows)
        tokens, rows = tokens - alone[0], rows - alone[1]
        if right == len(new) > len(tree.path(new)):
            lost = 1 + sum(lookup.tree.below(new).reach())
    hits = {source: len(its.path(new)) for source, its in others.items()}
    for source, its in others.items():
        its_tokens = tokens * hits[source] / max(1, sum(hits.values()))
        size = len(its) / sum(map(len, others.values()))
        shares[source] = (its_tokens - lost * size, rows * size)
    return shares


@dataclass(frozen=True)
class Entry:
    """A source's part in one sequence's step."""

    source: Source
    tree: Tree
    new: list[int]
    saved_ns: float
    spent_ns: float

    def by_name(self) -> dict[str, tuple[float, float]]:
        """Shares the gain among the nodes' names by accepted nodes, and the cost by all."""
        names = self.tree.sources or [self.source.value]
        hits = [names[node] for node in self.tree.path(self.new)] or names
        return {
            name: (self.saved_ns * hits.count(name) / len(hits), self.spent_ns * count / len(names))
            for name, count in Counter(names).items()
        }
