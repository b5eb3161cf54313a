"""Draft trees: what drafters propose and the verifier walks."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from draftmesh.v1.common_pb2 import Draft

ROOT = -1  # the sequence's last token
MAX_SOURCE_CHARACTERS = 64

Path = tuple[int, ...]  # the tokens from the sequence's end down to a node; empty for the root
Choices = tuple[list[int], list[float]]  # a node's likeliest next tokens, and their shares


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
        return len(self.tokens) - 1

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self.tokens)):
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
        if len(path := self.path(tokens)) < len(tokens):
            return Tree()
        return self._subtree([ROOT, *path][-1], range(len(self)))

    def path_probs(self) -> list[float]:
        """Each node's probability of being accepted together with all its ancestors."""
        probs: list[float] = []
        for parent, acceptance in zip(self.parents, self.acceptance, strict=True):
            probs.append(acceptance * (1 if parent == ROOT else probs[parent]))
        return probs

    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    def best(self, count: int) -> "Tree":
        """The subtree of the `count` nodes that are likeliest to be reached."""
        if len(self) <= count:
            return self
        path_probs = self.path_probs()
        return self._subtree(ROOT, sorted(range(len(self)), key=lambda n: -path_probs[n])[:count])

    def _subtree(self, root: int, nodes: Iterable[int]) -> "Tree":
        """Those of the nodes that lie below `root`, in their order."""
        tree, renamed = Tree(), {root: ROOT}
        for node in nodes:
            if (parent := renamed.get(self.parents[node])) is not None:
                guess = (self.tokens[node], self.acceptance[node], self.sources[node])
                renamed[node] = tree.add(parent, *guess)
        return tree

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
