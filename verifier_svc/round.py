"""What is asked of each source for one sequence's next step, and what they offer."""

from dataclasses import dataclass, field
from enum import StrEnum

from draftmesh.drafting.tree import Tree
from draftmesh.v1.common_pb2 import Budget


class Source(StrEnum):
    """What the policy can ask or leave out."""

    SELF = "self"
    HEAD = "head"
    DRAFTER = "drafter"  # the service, with all its proposers
    LOOKUP = "lookup"  # suffix and recycle


@dataclass
class Offer:
    tree: Tree = field(default_factory=Tree)
    ns: int = 0  # of the step's time
    prefill_ns: int | None = None  # see Draft.prefill_ns


@dataclass
class Round:
    budget: Budget = field(default_factory=Budget)
    offers: dict[Source, Offer] = field(default_factory=dict)  # one for each source that is asked
    late: bool = False  # the drafter missed its deadline
    composed: bool = False  # the sequence's draft is up to date with the offers
