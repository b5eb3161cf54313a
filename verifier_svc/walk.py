from collections.abc import Callable

from draftmesh.drafting.tree import ROOT, Tree
from verifier_svc.sequence import Sequence


def walk(sequence: Sequence, tree: Tree, sample_after: Callable[[int], int]) -> list[int]:
    """Verifies a draft: samples a token, and continues from the child that matches it, if any.

    `sample_after(node)` samples from the logits that follow a node. Returns the accepted nodes.
    """
    path: list[int] = []
    node: int | None = ROOT
    while not sequence.check_end() and node is not None:
        sequence.append(sample_after(node))
        node = tree.child(node, sequence.tokens[-1])
        if node is not None:
            path.append(node)
    return path
