"""Grows one tree, best node first, from all sources' guesses at what follows each path."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from draftmesh.drafting.tree import ROOT, Path, Tree, pays, price
from draftmesh.v1.common_pb2 import Budget

Guess = tuple[int, float, str]  # a token, its acceptance probability, and its source
Guesser = Callable[[Path], Sequence[Guess]]


def guesser_of(tree: Tree) -> Guesser:
    paths, guesses = tree.paths(), defaultdict(list)
    for node, parent in enumerate(tree.parents):
        guess = (tree.tokens[node], tree.acceptance[node], tree.sources[node])
        guesses[paths[parent]].append(guess)
    return guesses.__getitem__


def merged(guessers: Sequence[Guesser], path: Path) -> dict[int, tuple[float, str]]:
    """At most one token is right, so each source shares the chance that the earlier ones leave."""
    guesses: dict[int, tuple[float, str]] = {}
    left = 1.0
    for guesser in guessers:
        claimed = 0.0
        for token, acceptance, source in guesser(path):
            before, source = guesses.get(token, (0, source))
            guesses[token] = (min(1, before + left * acceptance), source)
            claimed += acceptance
        left *= max(0, 1 - claimed)
    return guesses


def best_tree(guessers: Sequence[Guesser], budget: Budget, stops: Collection[int]) -> Tree:
    tree = Tree()
    candidates: list[tuple[float, int, Path, float, str]] = []  # by minus their reach
    node, reach, path = ROOT, 1.0, Path()
    while len(tree) < budget.tokens:
        least = price(budget, len(tree))
        if reach >= least and not (path and path[-1] in stops):
            for token, (acceptance, source) in merged(guessers, path).items():
                if reach * acceptance >= least:
                    entry = (-reach * acceptance, node, (*path, token), acceptance, source)
                    heapq.heappush(candidates, entry)
        if not candidates or not pays(budget, len(tree), -candidates[0][0]):
            break
        negated, parent, path, acceptance, source = heapq.heappop(candidates)
        node, reach = tree.add(parent, path[-1], acceptance, source), -negated
        if budget.chain:
            candidates.clear()
    return tree
