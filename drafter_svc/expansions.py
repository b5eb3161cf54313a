"""Remembers what the draft model has computed past a sequence's end, and builds trees from it.

A node's choices depend only on the text up to it. So a tree comes out the same whether its nodes
were computed in this round or ahead of it, and only the missing ones need a pass.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from draftmesh.drafting.tree import ROOT, Choices, Path, Tree
from draftmesh.drafting.tree_builder import TreeBuilder
from draftmesh.sampling.sampler import Sampler

_OUTCOMES = 24


class Row(NamedTuple):
    """A node that the model has yet to compute. Its parent has been computed."""

    path: Path
    sampler: Sampler


class Expansions:
    """The computed nodes. Their KV follows the sequence's, in the order of `parents`."""

    def __init__(self) -> None:
        self.choices: dict[Path, Choices] = {}
        self.parents: list[int] = []
        self._nodes: dict[Path, int] = {(): ROOT}

    def __len__(self) -> int:
        return len(self.parents)

    def place(self, path: Path) -> None:
        """Gives a node the next slot."""
        self._nodes[path] = len(self.parents)
        self.parents.append(self._nodes[path[:-1]])

    def reroot(self, tokens: Path) -> tuple[list[int], list[int]]:
        """Keeps only what lies under these tokens.

        Returns the former indices of the nodes that carry them, and of those that stay.
        """
        nodes, choices, depth = self._nodes, self.choices, len(tokens)
        steps = (tokens[:end] for end in range(1, depth + 1))
        accepted = [nodes[path] for path in takewhile(nodes.__contains__, steps)]
        self.choices = {
            path[depth:]: its for path, its in choices.items() if path[:depth] == tokens
        }
        self.parents, self._nodes = [], {(): ROOT}
        for path in filter(None, self.choices):
            self.place(path)
        return accepted, [nodes[tokens + path] for path in self.choices if path]


class Growth:
    """Grows the tree that follows `stem`, as far as its nodes have been computed."""

    def __init__(self, builder: TreeBuilder, expansions: Expansions, stem: Path = ()) -> None:
        self.builder = builder
        self._expansions = expansions
        self._frontier = {ROOT: stem}
        self._paths = {ROOT: stem}

    def missing(self, pass_ns: float, row_ns: float = 0) -> list[Row]:
        """The nodes that it needs next. Empty once the tree is complete.

        It does without those that would not pay for a pass together, or for a row each.
        """
        builder, choices, tree = self.builder, self._expansions.choices, self.builder.tree
        while self._frontier:
            unknown = [node for node, path in self._frontier.items() if path not in choices]
            wanted = [node for node in unknown if builder.is_worth([node], row_ns)]
            if wanted and builder.is_worth(wanted, pass_ns):
                return [Row(self._frontier[node], builder.sampler(node)) for node in wanted]
            for node, path in self._frontier.items():
                builder.add_children(node, *choices.get(path, ([], [])))
            self._frontier = {
                node: (*self._paths[tree.parents[node]], tree.tokens[node])
                for node in (builder.frontier if builder.advance(0) else ())
            }
            self._paths |= self._frontier
        return []


class Lookahead:
    """Grows the next round's trees for the likeliest outcomes of a draft that is being verified.

    An outcome is an accepted path and a bonus token (arXiv 2603.03251). The model ranks bonus
    tokens under the noise that the verifier will use, so sampling makes them no harder to guess.
    """

    def __init__(
        self,
        sent: Tree,
        sampler: Sampler,
        expansions: Expansions,
        new_builder: Callable[[Sampler], TreeBuilder],
        stop_tokens: set[int],
        bonus_tokens: int,
    ) -> None:
        """`bonus_tokens` is how many of a node's choices may be tried."""
        self._expansions, self._new_builder = expansions, new_builder
        self._stop_tokens, self._bonus_tokens = stop_tokens, bonus_tokens
        self._samplers: dict[Path, Sampler] = {(): sampler}  # after each node that was sent
        self._growths: list[tuple[float, Growth]] | None = None
        for path in filter(None, sent.paths().values()):
            if stop_tokens.isdisjoint(path):
                self._samplers[path] = self._sampler_after(path)

    def missing(self, row_ns: float) -> Iterator[tuple[float, Row]]:
        """The nodes that it needs next, each with the chance of its outcome, likeliest first."""
        known = self._expansions.choices
        if leaves := [Row(*sent) for sent in self._samplers.items() if sent[0] not in known]:
            return ((1, row) for row in leaves)
        if self._growths is None:
            self._growths = [(chance, self._growth(path)) for chance, path in self._likeliest()]
        return ((chance, row) for chance, each in self._growths for row in each.missing(0, row_ns))

    def _likeliest(self) -> list[tuple[float, Path]]:
        chances: dict[Path, float] = {(): 1}
        for path in self._samplers:
            tokens, shares = self._expansions.choices[path]
            for token, share in zip(tokens[: self._bonus_tokens], shares, strict=False):
                if share > 0 and token not in self._stop_tokens:
                    chances[(*path, token)] = chances[path] * share
        outcomes = [(chances[path], path) for path in chances.keys() - self._samplers.keys()]
        return sorted(outcomes, reverse=True)[:_OUTCOMES]

    def _growth(self, outcome: Path) -> Growth:
        return Growth(self._new_builder(self._sampler_after(outcome)), self._expansions, outcome)

    def _sampler_after(self, path: Path) -> Sampler:
        return self._samplers[path[:-1]].after(path[-1])
