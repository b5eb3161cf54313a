"""One sequence's round: whom it asks, what they offer, and what each has added to its step."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from draftmesh.drafting.proposer import Ask, Proposer
from draftmesh.drafting.tree import Tree
from verifier_svc.sequence import Sequence
from verifier_svc.speculation.accounts import Account


@dataclass(eq=False)
class Source:
    """A proposer with its account. To a verifier, each gateway's drafter is one proposer."""

    proposer: Proposer[Any]
    account: Account


@dataclass
class Offer:
    tree: Tree = field(default_factory=Tree)  # what the proposer would have drafted alone
    ns: int = 0  # of the step's time
    prefill_ns: int | None = None  # see Draft.prefill_ns
    late: bool = False  # it missed its deadline

    @property
    def declines_prefill(self) -> bool:
        return self.prefill_ns == 0 and not self.tree


@dataclass
class Round:
    ask: Ask[Sequence]
    offers: dict[Source, Offer] = field(default_factory=dict)  # one for each proposer in `ask`
    composed: bool = False  # the sequence's draft is up to date with the offers

    def contributions(self, tree: Tree, new: list[int]) -> dict[Source, tuple[float, float]]:
        """The tokens and the rows that each has added to a step that gave the `new` tokens.

        A lookup is nearly free, so the others share only what goes beyond its own tree. Where
        they have crowded a right guess of that tree out, their tokens are negative.
        """
        shares: dict[Source, tuple[float, float]] = dict.fromkeys(self.offers, (0, 0))
        tokens, rows, lost = max(0, len(new) - 1), len(tree), 0.0
        lookup = next((source for source in self.offers if source.proposer.is_lookup), None)
        others = {s: offer.tree for s, offer in self.offers.items() if s != lookup and offer.tree}
        if lookup:
            looked_up = self.offers[lookup].tree
            right = len(looked_up.path(new))
            alone = (min(tokens, right), min(rows, len(looked_up)))
            shares[lookup] = alone if others else (tokens, rows)
            tokens, rows = tokens - alone[0], rows - alone[1]
            if right == len(new) > len(tree.path(new)):
                lost = 1 + sum(looked_up.below(new).path_probs())
        hits = {source: len(offered.path(new)) for source, offered in others.items()}
        for source, offered in others.items():
            accepted = tokens * hits[source] / max(1, sum(hits.values()))
            size = len(offered) / sum(map(len, others.values()))
            shares[source] = (accepted - lost * size, rows * size)
        return shares


@dataclass(frozen=True)
class Entry:
    """A proposer's part in one sequence's step."""

    name: str
    tree: Tree
    new: list[int]
    saved_ns: float
    spent_ns: float

    def by_name(self) -> dict[str, tuple[float, float]]:
        """Shares the gain among the nodes' names by accepted nodes, and the cost by all."""
        names = self.tree.sources or [self.name]
        hits = [names[node] for node in self.tree.path(self.new)] or names
        return {
            name: (self.saved_ns * hits.count(name) / len(hits), self.spent_ns * count / len(names))
            for name, count in Counter(names).items()
        }
