from dataclasses import dataclass, field
from typing import Any

from draftmesh.v1.common_pb2 import Open
from draftmesh.v1.gateway_pb2 import Usage
from gateway.routing.steps import Steps


def opening_with(request: Open, more: Open) -> Open:
    opening = Open()
    opening.CopyFrom(request)  # merging a long prompt would serialize and parse it
    opening.MergeFrom(more)
    return opening


@dataclass(eq=False)
class Sequence:
    """The gateway's state for one answer: enough to resume it on any verifier."""

    request: Open
    prefix: bytes  # the key for prefix-aware routing
    steps: Steps
    usage: Usage  # its request's; the relay counts hits, hand-offs and failovers into it
    generated: list[int] = field(default_factory=list)
    scored: int = 0  # prompt logprobs that have come
    resumptions: int = 0

    def __post_init__(self) -> None:
        self.id = self.request.sequence_id

    @property
    def length(self) -> int:
        return len(self.request.prompt_token_ids) + len(self.generated)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt_token_ids) + self.request.sampling.max_tokens

    def tokens_after(self, length: int) -> list[int]:
        """`length` is at least the prompt's."""
        return self.generated[length - len(self.request.prompt_token_ids) :]

    def opening(self, **fields: Any) -> Open:
        progress = Open(
            generated_token_ids=self.generated,
            scored_tokens=self.scored,
            resumptions=self.resumptions,
            **fields,
        )
        return opening_with(self.request, progress)
