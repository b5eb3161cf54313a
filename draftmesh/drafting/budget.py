"""How to read a `Budget`. It is fixed, a number of nodes, or priced: each node must pay."""

from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.v1.common_pb2 import Budget


def is_priced(budget: Budget) -> bool:
    """If not it is fixed, and a model's draft depends on the text alone, not on learnt state."""
    return budget.token_ns > 0


def prices(budget: Budget) -> list[float]:
    """The path probability at which each node's row breaks even; 0 in a fixed budget."""
    given = budget.min_acceptance[: budget.tokens] if is_priced(budget) else []
    return given + [0] * (budget.tokens - len(given))


def branches(budget: Budget) -> int:
    """The most children that a model gives a node."""
    return 1 if budget.chain else min(MAX_BRANCHES, max(1, budget.branches))
