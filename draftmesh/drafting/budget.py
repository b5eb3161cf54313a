"""How to read a `Budget`. It is fixed, a number of nodes, or priced: each node must pay."""

from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.v1.common_pb2 import Budget


def is_priced(budget: Budget) -> bool:
    """If not it is fixed, and a model's draft depends on the text alone, not on learnt state."""
    return budget.token_ns > 0


def price(budget: Budget, node: int) -> float:
    """The path probability at which the `node`th row breaks even; 0 in a fixed budget."""
    has_price = is_priced(budget) and node < len(budget.min_acceptance)
    return budget.min_acceptance[node] if has_price else 0


def branches(budget: Budget) -> int:
    """The most children that a model gives a node."""
    return 1 if budget.chain else min(MAX_BRANCHES, max(1, budget.branches))
