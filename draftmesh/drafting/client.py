"""The calling side of a Propose stream, for the gateway and for a `grpc:` drafter's proposer."""

import itertools
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from draftmesh.runtime.transport import OPEN_BYTES
from draftmesh.v1.common_pb2 import Budget, Draft, Open
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse


class _Opened(Protocol):
    request: Open


Sequence = TypeVar("Sequence", bound=_Opened)


class DrafterClient(Generic[Sequence]):
    """What the drafter on one stream has been told. It does no I/O; a new stream needs a new one.

    One request is in flight at a time, so stale rounds never queue up.
    """

    def __init__(self, tokens_after: Callable[[Sequence, int], list[int]]) -> None:
        """`tokens_after` gives a sequence's tokens past a length, which counts the prompt."""
        self.in_flight = False
        self.unsent: dict[Sequence, Budget] = {}
        self._tokens_after = tokens_after
        self._ids = itertools.count(1)  # the callers' own ids may come from several streams
        self._told: dict[Sequence, tuple[int, int]] = {}  # its id on the stream, and its length
        self._closing: set[Sequence] = set()
        self._asked: dict[tuple[int, int], tuple[Sequence, Budget]] = {}  # by id and length

    def is_open(self, sequence: Sequence) -> bool:
        return sequence in self._told and sequence not in self._closing

    def ask(self, sequence: Sequence, budget: Budget) -> None:
        """The next request opens the sequence if need be, and carries its new tokens."""
        self.unsent[sequence] = budget

    def close(self, sequence: Sequence) -> None:
        self.unsent.pop(sequence, None)
        if sequence in self._told:
            self._closing.add(sequence)
            self.ask(sequence, Budget())  # sends the last tokens, for the drafter's cache

    def next_request(self, timeout_ns: int | None) -> ProposeRequest | None:
        if self.in_flight or not self.unsent:
            return None
        request, open_bytes = ProposeRequest(timeout_ns=timeout_ns), 0
        for sequence in list(self.unsent):
            if sequence not in self._told:
                if open_bytes >= OPEN_BYTES:
                    continue
                open_bytes += self._open(sequence, request.opens.add())
            sequence_id, length = self._told[sequence]
            new, budget = self._tokens_after(sequence, length), self.unsent.pop(sequence)
            request.extensions.add(sequence_id=sequence_id, token_ids=new, budget=budget)
            self._told[sequence] = (sequence_id, length + len(new))
            if budget.tokens:
                self._asked[self._told[sequence]] = (sequence, budget)
            if sequence in self._closing:
                request.closes.append(sequence_id)
                self._closing.remove(sequence)
                del self._told[sequence]
        self.in_flight = True
        return request

    def drafts(self, response: ProposeResponse) -> list[tuple[Sequence, Budget, Draft]]:
        """Takes the reply. Each sequence that was asked for gets a draft, empty if it has none."""
        asked, self._asked, self.in_flight = self._asked, {}, False
        drafts = {(draft.sequence_id, draft.length): draft for draft in response.drafts}
        return [
            (sequence, budget, drafts.get((sequence_id, length)) or Draft(length=length))
            for (sequence_id, length), (sequence, budget) in asked.items()
        ]

    def _open(self, sequence: Sequence, opening: Open) -> int:
        """Fills in `opening`, and returns its size."""
        opening.CopyFrom(sequence.request)
        opening.ClearField("tiles")  # a drafter has no encoder, and reads their tokens as text
        opening.sequence_id = next(self._ids)
        length = len(opening.prompt_token_ids) + len(opening.generated_token_ids)
        self._told[sequence] = (opening.sequence_id, length)
        return opening.ByteSize()
