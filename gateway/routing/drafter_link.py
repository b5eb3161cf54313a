import math
from collections.abc import Callable

from draftmesh.drafting.client import DrafterClient
from draftmesh.runtime.transport.interface import PROPOSE
from draftmesh.v1.common_pb2 import Budget, Draft, Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse
from gateway.routing.link import Link
from gateway.routing.sequence import Sequence

_MAX_DRAFT_BYTES = 16 << 10


class DrafterLink(Link[ProposeRequest, ProposeResponse]):
    """The stream to a drafter.

    When the reply comes or the stream breaks, every sequence that was asked for gets a draft, empty
    if need be, so that the verifier need not wait out its deadline.
    """

    method = PROPOSE

    def __init__(
        self,
        address: str,
        hello: Hello,
        on_change: Callable[[], None],
        on_draft: Callable[[Sequence, Draft, int], None],
    ) -> None:
        super().__init__(address, hello, on_change)
        self._on_draft = on_draft
        self._client = DrafterClient(Sequence.tokens_after)
        self._timeout_ns: int | None = None

    def open(self, sequence: Sequence) -> None:
        """Lets a drafter with its own device prefill the prompt while the verifier does."""
        self.sequences[sequence.id] = sequence
        self.ask(sequence, Budget(), self._timeout_ns)

    def ask(self, sequence: Sequence, budget: Budget, timeout_ns: int | None) -> None:
        self._client.ask(sequence, budget)
        self._timeout_ns = timeout_ns
        self._write_soon()

    def close(self, sequence: Sequence) -> None:
        if self.sequences.pop(sequence.id, None):
            self._client.close(sequence)
            self._write_soon()

    def next_request(self) -> ProposeRequest | None:
        if request := self._client.next_request(self._timeout_ns):
            self._silence = 0
        return request

    def _expected_silence(self) -> float:
        idle = not self._client.in_flight
        return math.inf if idle or self._timeout_ns is None else self._timeout_ns / 1e9

    def _handle(self, response: ProposeResponse) -> None:
        self._write_soon()
        for sequence, _, draft in self._client.drafts(response):
            if draft.ByteSize() > _MAX_DRAFT_BYTES:
                draft = Draft(length=draft.length)
            self._on_draft(sequence, draft, max(0, response.draft_ns))

    def _lost(self) -> None:
        self._handle(ProposeResponse())
        for sequence, budget in self._client.unsent.items():
            if budget.tokens:
                self._on_draft(sequence, Draft(length=sequence.length), 0)
        self.sequences, self._client = {}, DrafterClient(Sequence.tokens_after)
