"""Which verifiers have a sequence: routing, hand-off and failover."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from draftmesh.v1.common_pb2 import Draft, Lease
from draftmesh.v1.verifier_pb2 import Admission
from gateway.errors import RequestError, Unavailable
from gateway.routing.replicas import Replicas
from gateway.routing.sequence import Sequence
from gateway.routing.verifier_link import VerifierLink

# Guards against a request that crashes verifiers. Once enough verifiers are lost with no token in
# between, a sequence runs alone (a "trial"), so that its batch is not blamed with it.
_SUSPECT_LOSSES = 2
_MAX_FAILED_TRIALS = 2
_MAX_LOSSES = 20  # a backstop, in case verifiers die before they report a trial


@dataclass
class _Assignment:
    decoder: VerifierLink | None = None
    prefill: VerifierLink | None = None  # until the decoder has pulled its blocks
    running_on: VerifierLink | None = None  # whichever of the two is running it now
    losses: int = 0  # verifiers lost since its last token
    trials: int = 0  # trials failed since its last token
    waited: float = 0  # seconds, with no verifier that could take it


def _can_run(sequence: Sequence, link: VerifierLink) -> bool:
    hello, request = link.peer_hello, sequence.request
    return (
        hello.model_fingerprint == request.model_fingerprint
        and hello.adapters.get(request.adapter, "") == request.adapter_fingerprint
        and hello.max_model_len >= sequence.max_length
    )


class Placement:
    def __init__(
        self,
        decoders: Replicas[VerifierLink],
        prefills: Replicas[VerifierLink],
        min_prefill_tokens: int,
        fail: Callable[[Sequence, RequestError], None],
    ) -> None:
        self._decoders = decoders
        self._prefills = prefills
        self._min_prefill_tokens = min_prefill_tokens
        self._fail = fail
        self._assignments: dict[Sequence, _Assignment] = {}
        self._unassigned: dict[Sequence, _Assignment] = {}  # those with no decoder
        self._trials: dict[VerifierLink, Sequence] = {}  # the sequence that each runs alone

    @property
    def unassigned(self) -> int:
        return len(self._unassigned)

    def verifier_of(self, sequence: Sequence) -> VerifierLink | None:
        assignment = self._assignments.get(sequence)
        return assignment.running_on if assignment else None

    def start(self, sequences: list[Sequence], decoder: VerifierLink) -> None:
        """Places all `n` answers of a prompt on the same verifiers, so it is prefilled once."""
        first, prefill, min_cached = sequences[0], None, 0
        if self._prefills and first.length >= self._min_prefill_tokens:
            # Only the decoder knows its prefix cache, so it gets the prompt first. It declines if
            # fewer than `min_cached` tokens are cached, and the prefill node takes over.
            min_cached = min(-(-first.length // 2), first.length - self._min_prefill_tokens + 1)
            prefill = self._prefills.choose(
                first.prefix,
                lambda link: _can_run(first, link) and link.shares_blocks_with(decoder),
            )
        for sequence in sequences:
            self._assignments[sequence] = _Assignment(decoder, prefill)
            for link in filter(None, (decoder, prefill)):
                link.sequences[sequence.id] = sequence
            self._run(sequence, decoder, min_cached_tokens=min_cached)

    def declined(self, sequence: Sequence) -> None:
        assignment = self._assignments[sequence]
        if assignment.prefill:
            self._run(sequence, assignment.prefill, hand_off=True)
        else:
            sequence.usage.handoffs.outcomes["no_prefill_node"] += 1
            self._run(sequence, assignment.decoder)

    def handed_off(self, sequence: Sequence, lease: Lease, head_draft: Draft) -> None:
        assignment = self._assignments[sequence]
        decoder, prefill = assignment.decoder, assignment.prefill
        if decoder and prefill and prefill.shares_blocks_with(decoder):
            self._run(sequence, decoder, lease=lease, head_draft=head_draft)
        else:  # its decoder was lost, and a successor may have other ranks or another head
            sequence.usage.handoffs.outcomes["failed"] += 1
            self._leave_prefill(sequence)
            self._run(sequence, decoder)

    def refused_prefill(self, sequence: Sequence) -> bool:
        """Falls back to the decoder if the refusal came from a prefill node. True if it did."""
        assignment = self._assignments[sequence]
        if refused := assignment.running_on is assignment.prefill:
            sequence.usage.handoffs.outcomes["no_room"] += 1
            self._leave_prefill(sequence)
            self._run(sequence, assignment.decoder)
        return refused

    def trial_begun(self, sequence: Sequence, link: VerifierLink) -> None:
        self._trials[link] = sequence

    def admitted(self, sequence: Sequence, admission: Admission) -> None:
        """Records a sequence's first token on a verifier. Call before appending that token."""
        assignment, usage, prompt = (
            self._assignments[sequence],
            sequence.usage,
            sequence.request.prompt_token_ids,
        )
        if not sequence.generated and not sequence.resumptions and not sequence.request.choice:
            usage.cached_tokens += admission.cached_tokens
        if admission.HasField("transfer"):
            transfer = admission.transfer
            usage.handoffs.outcomes[transfer.outcome] += 1
            usage.handoffs.recomputed_tokens += len(prompt) - admission.cached_tokens
            if transfer.moved_blocks:
                usage.handoffs.moved_blocks[transfer.transport] += transfer.moved_blocks
        assignment.losses = assignment.trials = 0
        if assignment.running_on is assignment.decoder:
            self._leave_prefill(sequence)
        self._end_trial(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._leave_prefill(sequence)
        self._unassigned.pop(sequence, None)
        if decoder := self._assignments.pop(sequence).decoder:
            del decoder.sequences[sequence.id]
            decoder.close(sequence.id)
        self._end_trial(sequence)

    def lost(self, link: VerifierLink) -> None:
        sequences, link.sequences = list(link.sequences.values()), {}
        interrupted = [each for each in sequences if self._assignments[each].running_on is link]
        to_fail = self._blame(link, interrupted)
        for sequence in sequences:
            assignment = self._assignments[sequence]
            if assignment.decoder is link:
                assignment.decoder, self._unassigned[sequence] = None, assignment
            else:
                assignment.prefill = None
        for sequence in interrupted:
            self._leave_prefill(sequence)
            sequence.resumptions += 1
            sequence.usage.failovers += 1
            if decoder := self._assignments[sequence].decoder:
                sequence.usage.handoffs.outcomes["failed"] += 1
            self._run(sequence, decoder)
        for sequence in to_fail:
            problem = "verifiers were lost again and again on this request, also on it alone"
            self._fail(sequence, RequestError(f"{problem}; see their logs"))

    def assign_decoders(self) -> None:
        """Assigns decoders to sequences that lost theirs. Call when a replica becomes ready."""
        for sequence, assignment in sorted(
            self._unassigned.items(), key=lambda item: -item[1].trials
        ):
            assignment.decoder = self._decoders.choose(sequence.prefix, partial(_can_run, sequence))
            if assignment.decoder:
                del self._unassigned[sequence]
                assignment.decoder.sequences[sequence.id], assignment.waited = sequence, 0
                if not assignment.running_on:
                    self._run(sequence, assignment.decoder)

    def tick(self, seconds: float, timeout: float) -> None:
        """Fails the sequences that no verifier could take for `timeout` seconds."""
        self.assign_decoders()
        for sequence, assignment in list(self._unassigned.items()):
            assignment.waited += seconds
            if assignment.waited > timeout:
                self._fail(sequence, Unavailable("the verifier was lost, and none came; try again"))

    def _blame(self, link: VerifierLink, interrupted: list[Sequence]) -> list[Sequence]:
        """Counts the loss against sequences that may have caused it. Returns those to fail."""
        if tried := self._trials.pop(link, None):
            self._assignments[tried].trials += 1
        by_suspicion = sorted(
            interrupted,
            key=lambda s: (self._assignments[s].losses < _SUSPECT_LOSSES, not s.resumptions),
        )
        suspects = [tried] if tried else by_suspicion[: link.peer_hello.max_num_seqs]
        assignments = {sequence: self._assignments[sequence] for sequence in suspects}
        for assignment in assignments.values():
            assignment.losses += 1
        return [
            s
            for s, a in assignments.items()
            if a.trials >= _MAX_FAILED_TRIALS or a.losses >= _MAX_LOSSES
        ]

    def _run(self, sequence: Sequence, link: VerifierLink | None, **fields: Any) -> None:
        assignment = self._assignments[sequence]
        assignment.running_on = link
        if link:
            link.open(sequence.opening(alone=assignment.losses >= _SUSPECT_LOSSES, **fields))
        else:
            self._leave_prefill(sequence)

    def _leave_prefill(self, sequence: Sequence) -> None:
        assignment = self._assignments[sequence]
        if link := assignment.prefill:
            assignment.prefill = None
            del link.sequences[sequence.id]
            link.close(sequence.id)

    def _end_trial(self, sequence: Sequence) -> None:
        for link in [link for link, tried in self._trials.items() if tried is sequence]:
            del self._trials[link]
