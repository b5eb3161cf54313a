"""Grows one tree, likeliest node first, from all proposers' guesses at what follows each path."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from draftmesh.drafting.budget import prices
from draftmesh.drafting.tree import ROOT, Path, Tree
from draftmesh.v1.common_pb2 import Budget

Guess = tuple[int, float, str]  # a token, its acceptance probability, and its source's name
Guesser = Callable[[Path], Sequence[Guess]]


def guesser_of(tree: Tree) -> Guesser:
    paths, guesses = tree.paths(), defaultdict(list)
    for node, parent in enumerate(tree.parents):
        guess = (tree.tokens[node], tree.acceptance[node], tree.sources[node])
        guesses[paths[parent]].append(guess)
    return guesses.__getitem__


def merge_guesses(guessers: Sequence[Guesser], path: Path) -> dict[int, tuple[float, str]]:
    """At most one token is right, so each guesser shares the probability that earlier ones left."""
    guesses: dict[int, tuple[float, str]] = {}
    unclaimed = 1.0
    for guesser in guessers:
        claimed = 0.0
        for token, acceptance, source in guesser(path):
            if token in guesses:
                before, source = guesses[token]
                guesses[token] = (min(1, before + unclaimed * acceptance), source)
            else:
                guesses[token] = (unclaimed * acceptance, source)
            claimed += acceptance
        unclaimed *= max(0, 1 - claimed)
    return guesses


def grow(guessers: Sequence[Guesser], budget: Budget, stop_tokens: Collection[int] = ()) -> Tree:
    """Adds nodes until the budget is full, or the likeliest one left would not pay for its row."""
    tree = Tree()
    candidates: list[tuple[float, int, Path, float, str]] = []  # by minus their path probability
    node, path_prob, path = ROOT, 1.0, Path()
    for least in prices(budget):
        if path_prob >= least and not (path and path[-1] in stop_tokens):
            for token, (acceptance, source) in merge_guesses(guessers, path).items():
                if path_prob * acceptance >= least:
                    entry = (-path_prob * acceptance, node, (*path, token), acceptance, source)
                    heapq.heappush(candidates, entry)
        if not candidates or -candidates[0][0] < least:
            break
        negated, parent, path, acceptance, source = heapq.heappop(candidates)
        node, path_prob = tree.add(parent, path[-1], acceptance, source), -negated
        if budget.chain:
            candidates.clear()
    return tree
