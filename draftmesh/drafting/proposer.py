"""The interface behind which every way of drafting sits."""

from dataclasses import dataclass, field
from typing import Protocol

from draftmesh.drafting.tree import Tree
from draftmesh.runtime.telemetry.traces import Trace
from draftmesh.v1.common_pb2 import Budget, Open


@dataclass(eq=False)
class Sequence:
    request: Open
    tokens: list[int] = field(init=False)  # committed ones; only the engine adds to it

    def __post_init__(self) -> None:
        self.tokens = [*self.request.prompt_token_ids, *self.request.generated_token_ids]
        self.trace = Trace(self.request.traceparent)


class Proposer(Protocol):
    def open(self, sequence: Sequence) -> None: ...

    def close(self, sequence: Sequence) -> None: ...

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        """What it has by the deadline, on `time.monotonic()`'s clock. None means no hurry."""

    def catch_up(self) -> bool:
        """Does a little of the work that prompts leave, between rounds. False if there was none."""
