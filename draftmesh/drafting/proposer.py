"""The interface that every drafting method implements."""

from dataclasses import dataclass, field
from typing import Protocol

from draftmesh.drafting.tree import Tree
from draftmesh.runtime.telemetry.traces import Trace
from draftmesh.v1.common_pb2 import Budget, Open


@dataclass(eq=False)
class Sequence:
    request: Open
    tokens: list[int] = field(init=False)  # committed ones; only the engine adds to it
    prefill_ns: int | None = None  # for this round's `Draft`; the draft model sets it

    def __post_init__(self) -> None:
        self.tokens = [*self.request.prompt_token_ids, *self.request.generated_token_ids]
        self.trace = Trace(self.request.traceparent)


class Proposer(Protocol):
    def open(self, sequence: Sequence) -> None: ...

    def close(self, sequence: Sequence) -> None: ...

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        """Returns the drafts that are ready by `deadline` (`time.monotonic()`; None: no limit)."""

    def catch_up(self) -> bool:
        """Does one short piece of background work, such as prefill. False if there was none."""
