"""Draft trees: what drafters propose and the verifier walks."""

from dataclasses import dataclass, field
from itertools import takewhile

from draftmesh.v1.common_pb2 import Budget, Draft

ROOT = -1  # the sequence's last token
MAX_SOURCE_CHARACTERS = 64

Path = tuple[int, ...]  # the tokens from the sequence's end down to a node; empty for the root
Choices = tuple[list[int], list[float]]  # a node's likeliest next tokens, and their shares


def pays(budget: Budget, node: int, reach: float) -> bool:
    """Whether the `node`th best node fits the budget, and its `reach` covers its row's cost."""
    return node < budget.tokens and reach >= price(budget, node)


def price(budget: Budget, node: int) -> float:
    """The acceptance probability at which the `node`th row breaks even; 0 for a fixed budget."""
    priced = budget.token_ns > 0 and node < len(budget.min_acceptance)
    return budget.min_acceptance[node] if priced else 0


@dataclass
class Tree:
    """Parallel lists with one entry a node; parents come before their children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    acceptance: list[float] = field(default_factory=list)  # given that the parent is accepted
    sources: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, acceptance: float, source: str) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.acceptance.append(acceptance)
        self.sources.append(source)
        return len(self) - 1

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    def path(self, tokens: list[int]) -> list[int]:
        """The nodes that carry these tokens, as far as they go."""
        nodes = [ROOT]
        for token in tokens:
            if (node := self.child(nodes[-1], token)) is None:
                break
            nodes.append(node)
        return nodes[1:]

    def paths(self) -> dict[int, Path]:
        """By node, from ROOT on."""
        paths: dict[int, Path] = {ROOT: ()}
        for node, (parent, token) in enumerate(zip(self.parents, self.tokens, strict=True)):
            paths[node] = (*paths[parent], token)
        return paths

    def below(self, tokens: list[int]) -> "Tree":
        """The subtree under the path of these tokens. It is empty if they leave the tree."""
        tree, path = Tree(), self.path(tokens)
        renamed = {[ROOT, *path][-1]: ROOT} if len(path) == len(tokens) else {}
        for node, parent in enumerate(self.parents):
            if parent in renamed:
                renamed[node] = tree.add(
                    renamed[parent], self.tokens[node], self.acceptance[node], self.sources[node]
                )
        return tree

    def children(self, parent: int) -> list[int]:
        return [node for node in range(parent + 1, len(self)) if self.parents[node] == parent]

    def reach(self) -> list[float]:
        """Each node's probability of being accepted together with all its ancestors."""
        chances: list[float] = []
        for parent, acceptance in zip(self.parents, self.acceptance, strict=True):
            chances.append(acceptance * (1 if parent == ROOT else chances[parent]))
        return chances

    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    def within(self, budget: Budget) -> "Tree":
        """The subtree that fits the budget and whose nodes are worth their rows."""
        tree = self._likeliest_path() if budget.chain else self
        chances = enumerate(sorted(tree.reach(), reverse=True))
        return tree.best(len(list(takewhile(lambda entry: pays(budget, *entry), chances))))

    def best(self, count: int) -> "Tree":
        """The subtree of the `count` nodes that are likeliest to be reached."""
        if len(self) <= count:
            return self
        reach = self.reach()
        tree, renamed = Tree(), {ROOT: ROOT}
        for node in sorted(range(len(self)), key=lambda node: -reach[node])[:count]:
            renamed[node] = tree.add(
                renamed[self.parents[node]],
                self.tokens[node],
                self.acceptance[node],
                self.sources[node],
            )
        return tree

    def _likeliest_path(self) -> "Tree":
        path, end = Tree(), ROOT
        while children := self.children(end):
            end = max(children, key=self.acceptance.__getitem__)
            path.add(len(path) - 1, self.tokens[end], self.acceptance[end], self.sources[end])
        return path

    def absorb(self, other: "Tree") -> None:
        """Merges in the tree of a lower-priority proposer.

        At most one sibling is accepted, so the other tree's estimates are scaled by the probability
        that this tree's siblings are all rejected.
        """
        left = dict.fromkeys(range(ROOT, len(self)), 1.0)
        for parent, acceptance in zip(self.parents, self.acceptance, strict=True):
            left[parent] = max(0, left[parent] - acceptance)
        renamed = {ROOT: ROOT}
        for node, token in enumerate(other.tokens):
            parent = renamed[other.parents[node]]
            twin = self.child(parent, token)
            if twin is None:
                twin = self.add(parent, token, 0, other.sources[node])
            gain = other.acceptance[node] * left.get(parent, 1)
            self.acceptance[twin] = min(1, self.acceptance[twin] + gain)
            renamed[node] = twin

    def to_draft(self, sequence_id: int, length: int) -> Draft:
        return Draft(
            sequence_id=sequence_id,
            length=length,
            token_ids=self.tokens,
            parents=self.parents,
            acceptance=self.acceptance,
            sources=self.sources,
        )

    @staticmethod
    def from_draft(draft: Draft, max_nodes: int, vocab_size: int) -> "Tree":
        """A malformed draft gives an empty tree."""
        size = len(draft.token_ids)
        well_formed = (
            size <= max_nodes
            and size == len(draft.parents) == len(draft.acceptance) == len(draft.sources)
            and all(0 <= token < vocab_size for token in draft.token_ids)
            and all(ROOT <= parent < node for node, parent in enumerate(draft.parents))
            and all(0 <= chance <= 1 for chance in draft.acceptance)
            and all(len(source) <= MAX_SOURCE_CHARACTERS for source in draft.sources)
        )
        if not well_formed:
            return Tree()
        return Tree([*draft.token_ids], [*draft.parents], [*draft.acceptance], [*draft.sources])
