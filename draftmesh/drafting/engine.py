"""The drafter's loop: answers draft requests, and lets proposers work ahead in between."""

import contextlib
import time
from collections import defaultdict

from draftmesh.config.options import InnerOptions
from draftmesh.drafting.proposer import Ask, Proposer, Sequence
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS, OutOfRange, check_open, check_token_ids
from draftmesh.runtime.telemetry import metrics
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox, Stream
from draftmesh.runtime.transport.interface import PROPOSE
from draftmesh.runtime.transport.streams import serving_streams
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse

_TIMEOUT_SHARE = 0.8  # the rest of the verifier's deadline is left for transport
_PROPOSING = metrics.histogram("draftmesh_proposer_seconds", "In a round.", "proposer")


class Engine:
    def __init__(self, proposers: list[Proposer[Sequence]], vocab_size: int) -> None:
        self.open_sequences = 0
        self._vocab_size = vocab_size
        self._proposers = proposers

    def serve(self, hello: Hello, options: InnerOptions) -> None:
        inbox = Inbox[ProposeRequest, ProposeResponse]()
        streams: dict[Stream[ProposeResponse], dict[int, Sequence]] = defaultdict(dict)
        busy = False
        with serving_streams(options, PROPOSE, hello, inbox, Health()):
            while True:
                messages = inbox.receive(0 if busy else None)
                for stream, request in messages:
                    if request is None:
                        sequences = streams.pop(stream, {})
                        self.round(sequences, ProposeRequest(closes=sequences))
                    else:
                        stream.send(self.round(streams[stream], request))
                busy = bool(messages) or any(each.work_ahead() for each in self._proposers)

    def round(self, sequences: dict[int, Sequence], request: ProposeRequest) -> ProposeResponse:
        """Applies a request to its stream's sequences, and drafts. Invalid entries are skipped."""
        started, deadline = time.monotonic_ns(), None
        if request.HasField("timeout_ns"):
            deadline = time.monotonic() + request.timeout_ns / 1e9 * _TIMEOUT_SHARE
        for opened in request.opens:
            with contextlib.suppress(OutOfRange):
                check_open(opened, self._vocab_size)
                if opened.sequence_id not in sequences:
                    sequences[opened.sequence_id] = Sequence(opened)
                    self.open_sequences += 1
                    for proposer in self._proposers:
                        proposer.open(sequences[opened.sequence_id])
        response = self._draft(self._extend(sequences, request), deadline, started)
        for sequence_id in request.closes:
            if closed := sequences.pop(sequence_id, None):
                self.open_sequences -= 1
                closed.trace.close()
                for proposer in self._proposers:
                    proposer.close(closed)
        return response

    def _extend(
        self, sequences: dict[int, Sequence], request: ProposeRequest
    ) -> list[Ask[Sequence]]:
        asks = {}
        for extension in request.extensions:
            try:
                check_token_ids("token_ids", new := extension.token_ids[:], self._vocab_size)
                sequence = sequences[extension.sequence_id]
            except (OutOfRange, KeyError):
                continue
            sequence.tokens += new
            for proposer in self._proposers if new else ():
                proposer.advance(sequence, new)
            if 0 < extension.budget.tokens <= MAX_DRAFT_TOKENS:
                asks[sequence] = Ask(sequence, extension.budget, self._proposers)
        return [*asks.values()]

    def _draft(
        self, asks: list[Ask[Sequence]], deadline: float | None, started_ns: int
    ) -> ProposeResponse:
        for proposer in self._proposers if asks else ():
            with _PROPOSING.labels(proposer.name).time():
                proposer.prepare(asks, deadline)
        trees, ended_ns = [ask.draft() for ask in asks], time.monotonic_ns()
        response = ProposeResponse(draft_ns=ended_ns - started_ns)
        for ask, tree in zip(asks, trees, strict=True):
            draft = tree.to_draft(ask.sequence.request.sequence_id, len(ask.sequence.tokens))
            if ask.prefill_ns is not None:
                draft.prefill_ns = ask.prefill_ns
            response.drafts.append(draft)
            ask.sequence.trace.round("draft", started_ns, ended_ns, drafted=len(tree))
        return response
