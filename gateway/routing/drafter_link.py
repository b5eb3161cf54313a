import math
from collections.abc import Callable

import grpc

from draftmesh.runtime.transport import OPEN_BYTES
from draftmesh.v1.common_pb2 import Budget, Draft, Hello, Open
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse
from draftmesh.v1.drafter_pb2_grpc import DrafterServiceStub
from gateway.routing.link import Link
from gateway.routing.sequence import Sequence

_MAX_DRAFT_BYTES = 16 << 10


class DrafterLink(Link[ProposeRequest, ProposeResponse]):
    """The stream to a drafter. One request is in flight, so stale rounds never queue up.

    When the reply comes or the stream breaks, every sequence that was asked for gets a draft, empty
    if need be, so that the verifier need not wait out its deadline.
    """

    peer = "drafter"

    def __init__(
        self,
        address: str,
        hello: Hello,
        on_change: Callable[[], None],
        on_draft: Callable[[Sequence, Draft, int], None],
    ) -> None:
        super().__init__(address, hello, on_change)
        self._on_draft = on_draft
        self._told: dict[Sequence, int] = {}  # generated tokens that the drafter has been sent
        self._news: dict[Sequence, Budget] = {}
        self._timeout_ns: int | None = None
        self._asked: dict[Sequence, int] | None = None  # in-flight sequences, with their lengths

    def drafts_for(self, request: Open) -> bool:
        return bool(request.prediction_token_ids) or not self.peer_hello.predictions_only

    def open(self, sequence: Sequence) -> None:
        """Lets a drafter with its own device prefill the prompt while the verifier does."""
        self.sequences[sequence.id] = sequence
        self.ask(sequence, Budget(), self._timeout_ns)

    def ask(self, sequence: Sequence, budget: Budget, timeout_ns: int | None) -> None:
        self._news[sequence] = budget
        self._timeout_ns = timeout_ns
        self._write_soon()

    def close(self, sequence: Sequence) -> None:
        self._news.pop(sequence, None)
        if self.sequences.pop(sequence.id, None) and sequence in self._told:
            self.ask(sequence, Budget(), self._timeout_ns)  # sends the last tokens, for the cache

    def next_request(self) -> ProposeRequest | None:
        if self._asked is not None or not self._news:
            return None
        request, size = ProposeRequest(timeout_ns=self._timeout_ns), 0
        self._asked, self._silence = {}, 0
        for sequence in list(self._news):
            if sequence not in self._told:
                if size >= OPEN_BYTES:
                    continue
                request.opens.append(sequence.request)
                size += sequence.request.ByteSize()
            new = sequence.generated[self._told.pop(sequence, 0) :]
            budget = self._news.pop(sequence)
            request.extensions.add(sequence_id=sequence.id, token_ids=new, budget=budget)
            if budget.tokens:
                self._asked[sequence] = sequence.length
            if sequence.id in self.sequences:
                self._told[sequence] = len(sequence.generated)
            else:
                request.closes.append(sequence.id)
        return request

    def _may_be_silent(self) -> float:
        idle = self._asked is None
        return math.inf if idle or self._timeout_ns is None else self._timeout_ns / 1e9

    def _call(
        self, channel: grpc.aio.Channel
    ) -> "grpc.aio.StreamStreamCall[ProposeRequest, ProposeResponse]":
        return DrafterServiceStub(channel).Propose()

    def _parse(self, data: bytes) -> ProposeResponse:
        return ProposeResponse.FromString(data)

    def _greeting(self, hello: Hello) -> ProposeRequest:
        return ProposeRequest(hello=hello)

    def _handle(self, response: ProposeResponse) -> None:
        asked, self._asked = self._asked or {}, None
        self._write_soon()
        drafts = {(draft.sequence_id, draft.length): draft for draft in response.drafts}
        for sequence, length in asked.items():
            draft = drafts.get((sequence.id, length))
            if draft is None or draft.ByteSize() > _MAX_DRAFT_BYTES:
                draft = Draft(sequence_id=sequence.id, length=length)
            self._on_draft(sequence, draft, max(0, response.draft_ns))

    def _lost(self) -> None:
        waiting = {s: s.length for s, budget in self._news.items() if budget.tokens}
        self._asked = (self._asked or {}) | waiting
        self._handle(ProposeResponse())
        self.sequences, self._told, self._news = {}, {}, {}
