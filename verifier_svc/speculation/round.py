"""One sequence's round: whom it asks, what they offer, and what each has added to its step."""

from dataclasses import dataclass, field

from draftmesh.drafting.proposer import Ask, Proposer
from draftmesh.drafting.tree import Tree
from draftmesh.v1.common_pb2 import Budget
from verifier_svc.sequence import Sequence
from verifier_svc.speculation.accounts import Account


@dataclass
class Offer:
    account: Account  # the proposer's
    tree: Tree = field(default_factory=Tree)  # what the proposer would have drafted alone
    ns: int = 0  # of the step's time
    prefill_ns: int | None = None  # see Draft.prefill_ns
    late: bool = False  # it missed its deadline

    @property
    def declines_prefill(self) -> bool:
        return self.prefill_ns == 0 and not self.tree


Offers = dict[Proposer[Sequence], Offer]
Contributions = dict[Proposer[Sequence], tuple[float, float]]


class Round(Ask[Sequence]):
    def __init__(self, sequence: Sequence, budget: Budget, offers: Offers) -> None:
        super().__init__(sequence, budget, offers.keys())
        self.offers = offers
        self.composed = False  # the sequence's draft is up to date with the offers

    def leave_out(self, proposers: list[Proposer[Sequence]]) -> None:
        for proposer in proposers:
            del self.offers[proposer]

    def merged_tree(self) -> Tree:
        """A lookup would go on below another's tree, but none has anything to add to its own."""
        trees = {proposer: offer.tree for proposer, offer in self.offers.items() if offer.tree}
        if len(self.offers) == 1 or [proposer.is_lookup for proposer in trees] == [True]:
            return next(iter(trees.values()), Tree())
        return self.draft()

    def contributions(self, tree: Tree, new: list[int]) -> Contributions:
        """The tokens and the rows that each has added to a step that gave the `new` tokens.

        A lookup is nearly free, so the others share only what goes beyond its own tree. Where
        they have crowded a right guess of that tree out, their tokens are negative.
        """
        shares: Contributions = dict.fromkeys(self.offers, (0, 0))
        tokens, rows, lost = max(0, len(new) - 1), len(tree), 0.0
        lookup = next((proposer for proposer in self.offers if proposer.is_lookup), None)
        others = {p: offer.tree for p, offer in self.offers.items() if p != lookup and offer.tree}
        if lookup:
            looked_up = self.offers[lookup].tree
            right = len(looked_up.path(new))
            alone = (min(tokens, right), min(rows, len(looked_up)))
            shares[lookup] = alone if others else (tokens, rows)
            tokens, rows = tokens - alone[0], rows - alone[1]
            if right == len(new) > len(tree.path(new)):
                lost = 1 + sum(looked_up.below(new).path_probs())
        hits = {proposer: len(offered.path(new)) for proposer, offered in others.items()}
        for proposer, offered in others.items():
            accepted = tokens * hits[proposer] / max(1, sum(hits.values()))
            size = len(offered) / sum(map(len, others.values()))
            shares[proposer] = (accepted - lost * size, rows * size)
        return shares
