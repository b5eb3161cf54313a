"""The drafter's loop: answers draft requests, and lets proposers work ahead in between."""

import contextlib
import time
from collections import defaultdict

from draftmesh.drafting.proposer import Proposer, Sequence
from draftmesh.drafting.tree import Tree
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS, OutOfRange, check_open, check_token_ids
from draftmesh.runtime.telemetry import metrics
from draftmesh.runtime.transport.inbox import Inbox, Stream
from draftmesh.v1.common_pb2 import Budget
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse

_TIMEOUT_SHARE = 0.8  # the rest of the verifier's deadline is left for transport
_SURE = 0.75  # later proposers are skipped if every node's reach exceeds this
_PROPOSING = metrics.histogram("draftmesh_proposer_seconds", "In a round.", "proposer")


class Engine:
    def __init__(self, proposers: list[Proposer], vocab_size: int) -> None:
        self.open_sequences = 0
        self._vocab_size = vocab_size
        self._proposers = proposers

    def run(self, inbox: Inbox[ProposeRequest, ProposeResponse]) -> None:
        streams: dict[Stream[ProposeResponse], dict[int, Sequence]] = defaultdict(dict)
        busy = False
        while True:
            messages = inbox.receive(0 if busy else None)
            for stream, request in messages:
                if request is None:
                    sequences = streams.pop(stream, {})
                    self.round(sequences, ProposeRequest(closes=sequences))
                else:
                    stream.send(self.round(streams[stream], request))
            busy = bool(messages) or any(proposer.catch_up() for proposer in self._proposers)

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
        asks = {}
        for extension in request.extensions:
            with contextlib.suppress(OutOfRange, KeyError):
                check_token_ids("token_ids", extension.token_ids, self._vocab_size)
                sequence = sequences[extension.sequence_id]
                sequence.tokens += extension.token_ids
                if 0 < extension.budget.tokens <= MAX_DRAFT_TOKENS:
                    asks[sequence] = extension.budget
        trees, ended = self._propose(asks, deadline), time.monotonic_ns()
        response = ProposeResponse(draft_ns=ended - started)
        for sequence, tree in trees.items():
            draft = tree.to_draft(sequence.request.sequence_id, len(sequence.tokens))
            if sequence.prefill_ns is not None:
                draft.prefill_ns, sequence.prefill_ns = sequence.prefill_ns, None
            response.drafts.append(draft)
            sequence.trace.round("draft", started, ended, drafted=len(tree))
        for sequence_id in request.closes:
            if closed := sequences.pop(sequence_id, None):
                self.open_sequences -= 1
                closed.trace.close()
                for proposer in self._proposers:
                    proposer.close(closed)
        return response

    def _propose(
        self, asks: dict[Sequence, Budget], deadline: float | None
    ) -> dict[Sequence, Tree]:
        trees = {sequence: Tree() for sequence in asks}
        undecided = dict(asks)
        for proposer in self._proposers:
            if not undecided:
                break
            started = time.monotonic()
            if proposed := proposer.propose(undecided, deadline):
                name = type(proposer).__name__.removesuffix("Proposer").lower()
                _PROPOSING.labels(name).observe(time.monotonic() - started)
            for sequence, tree in proposed.items():
                trees[sequence].absorb(tree)
                if tree and min(tree.reach()) > _SURE:
                    del undecided[sequence]
        return {sequence: tree.within(asks[sequence]) for sequence, tree in trees.items()}
