"""Owns each sequence's rounds, from its open to its close. Nothing else writes a draft."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.proposer import Ask, Proposer, TreeProposer
from draftmesh.v1.common_pb2 import Draft, Timings
from draftmesh.v1.verifier_pb2 import Update
from verifier_svc import telemetry
from verifier_svc.runner import Output
from verifier_svc.sequence import Sequence
from verifier_svc.speculation.drafter import GatewayDrafter, tree_of
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.round import Offer, Round, Source

_SURE = 0.75  # if each node that a request's own proposer offers is likelier, no drafter is asked


@dataclass(eq=False)
class DrafterSource(Source):
    proposer: GatewayDrafter


@dataclass
class _Sources:
    local: list[Source]
    drafter: DrafterSource


class Speculator:
    def __init__(
        self,
        policy: DraftPolicy,
        vocab_size: int,
        proposers: Iterable[Proposer[Sequence]] = (),
        overlap: bool = False,
    ) -> None:
        """With `overlap`, half of the batch is verified while the other is drafted for."""
        self.policy = policy
        self._vocab_size, self._overlap = vocab_size, overlap
        self._handed_over = TreeProposer[Sequence]("hand-off")  # what a prefill node has drafted
        self._local = [
            Source(each, policy.new_account()) for each in (*proposers, self._handed_over)
        ]
        self._sources: dict[Sequence, _Sources] = {}
        self._rounds: dict[Sequence, Round] = {}
        self._awaited: set[Sequence] = set()  # the drafter's draft has not come
        self._observing_ns: dict[Source, int] = {}  # for a sequence, in a step with no prefill

    def new_drafter(self) -> DrafterSource:
        """For a gateway's stream."""
        return DrafterSource(GatewayDrafter(), self.policy.new_account())

    def open(self, sequence: Sequence, drafter: DrafterSource, update: Update) -> None:
        """A resumed sequence drafts at once, so `update` may get a budget."""
        local = [
            Source(each.proposer, self.policy.new_account())
            if each.proposer.is_per_request
            else each
            for each in self._local
        ]
        self._sources[sequence], request = _Sources(local, drafter), sequence.request
        for source in local:
            source.proposer.open(sequence)
        if request.HasField("head_draft"):
            tree = tree_of(request.head_draft, sequence, self._vocab_size)
            self._handed_over.set_tree(sequence, tree)
        if request.generated_token_ids:
            self._begin_round(sequence, update)

    def close(self, sequence: Sequence) -> None:
        sources = self._sources.pop(sequence)
        for source in (*sources.local, sources.drafter):
            source.proposer.close(sequence)
        self._rounds.pop(sequence, None)
        self._awaited.discard(sequence)

    def receive(self, drafter: DrafterSource, sequence: Sequence | None, draft: Draft) -> None:
        """Takes the draft if it is awaited. A late one counts until its successor comes."""
        drafter.proposer.misses = 0
        if sequence is None or sequence not in self._awaited:
            return
        round_ = self._rounds[sequence]
        drafter.proposer.set_tree(sequence, tree_of(draft, sequence, self._vocab_size))
        round_.composed = False
        if draft.length == len(sequence.tokens):
            self._awaited.remove(sequence)
            if draft.HasField("prefill_ns"):
                round_.offers[drafter].prefill_ns = max(0, draft.prefill_ns)

    def await_drafts(self, receive: Callable[[float | None], None]) -> None:
        """Until the deadline. `receive` waits that many seconds at most for a message."""
        started = time.monotonic_ns()
        if self._overlap:
            self._defer_half()
        while due := [each for each in self._due() if self._drafter(each).proposer.is_awaited]:
            offers = [self._rounds[each].offers[self._drafter(each)] for each in due]
            timeout_ns, now = self.policy.timeout_ns(), time.monotonic_ns()
            left = None if timeout_ns is None else (started + timeout_ns - now) / 1e9
            if left is not None and left <= 0:
                break
            receive(left)
            _charge(offers, time.monotonic_ns() - now)
        late = self._due()
        for sequence in late:
            self._awaited.remove(sequence)
            self._rounds[sequence].offers[self._drafter(sequence)].late = True
            telemetry.LATE_DRAFTS.inc()
        for drafter in set(map(self._drafter, late)):
            drafter.proposer.misses += 1

    def compose(self) -> None:
        """Gives each sequence of the next step its draft, of all that its proposers guess."""
        self._compose(
            [
                round_
                for sequence, round_ in self._rounds.items()
                if round_.offers and not (round_.composed or sequence.deferred)
                if not sequence.request.hand_off
            ]
        )

    def draft_to_hand_over(self, sequence: Sequence) -> Draft:
        """Of the proposers that the decoding verifier cannot ask before its first step."""
        round_ = self._rounds[sequence]
        round_.offers = {s: o for s, o in round_.offers.items() if not s.proposer.is_lookup}
        round_.ask.proposers = [source.proposer for source in round_.offers]
        self._compose([round_])
        return sequence.draft.to_draft(sequence.request.sequence_id, len(sequence.tokens))

    def end_rounds(
        self,
        outputs: list[Output],
        updates: dict[Sequence, Update],
        timings: Timings,
        pending_prefills: int,
    ) -> None:
        """Books what the step's drafts have saved and cost, and tells proposers the new tokens."""
        chunks = [output.chunk for output in outputs]
        for entry in self.policy.record_step(chunks, timings, pending_prefills, self._rounds):
            for name, (saved_ns, spent_ns) in entry.by_name().items():
                telemetry.record_source(name, saved_ns, spent_ns)
        for output in outputs:
            sequence, sources = output.sequence, self._sources[output.sequence]
            if sequence in updates and (round_ := self._rounds.get(sequence)):
                updates[sequence].draft_late = any(each.late for each in round_.offers.values())
            if new_tokens := output.new_tokens:
                for source in (*sources.local, sources.drafter):
                    source.proposer.advance(sequence, new_tokens)

    def begin_rounds(self, outputs: list[Output], updates: dict[Sequence, Update]) -> None:
        """Puts the next budgets into `updates`, and lets the proposers read the step's outputs."""
        rounds = [
            self._begin_round(sequence, update)
            for sequence, update in updates.items()
            if update.token_ids and not sequence.ended
        ]
        outputs = [output for output in outputs if not output.sequence.refused]
        only_decodes = all(output.chunk.end - output.chunk.start == 1 for output in outputs)
        for source in self._local if outputs else ():
            asked, started = _asking(source.proposer, rounds), time.monotonic_ns()
            source.proposer.observe(outputs, [round_.ask for round_, _ in asked])
            share_ns = (time.monotonic_ns() - started) // max(1, len(asked))
            if only_decodes and asked:
                self._observing_ns[source] = share_ns
            # A head passes over prompts even if it is not asked, so that is no cost of a draft.
            for _, offer in asked:
                offer.ns += min(share_ns, self._observing_ns.get(source, share_ns))

    def _begin_round(self, sequence: Sequence, update: Update) -> Round:
        policy, sources = self.policy, self._sources[sequence]
        drafter, last = sources.drafter, self._rounds.get(sequence)
        offer = last.offers.get(drafter) if last and is_priced(last.ask.budget) else None
        if offer and offer.declines_prefill:
            drafter.proposer.pause(sequence)
        budget = policy.budget(sequence)
        selective = policy.is_selective(budget)
        asked = [
            source
            for source in ((*sources.local, drafter) if budget.tokens else ())
            if source.proposer.drafts_for(sequence)
            if not selective or policy.is_in_credit(source.account)
        ]
        ask = Ask(sequence, budget, [source.proposer for source in asked])
        if drafter in asked and _is_foretold(ask):
            asked.remove(drafter)
            ask.proposers.remove(drafter.proposer)
        self._rounds[sequence] = Round(ask, {source: Offer() for source in asked})
        self._awaited.discard(sequence)
        if drafter in asked:
            self._awaited.add(sequence)
            update.budget.CopyFrom(budget)
            if selective:
                update.budget.prefill_ns = policy.worth_prefilling_ns(sequence, drafter.account)
        return self._rounds[sequence]

    def _compose(self, rounds: list[Round]) -> None:
        limit_ns = self.policy.drafting_ns()
        deadline = None if limit_ns is None else time.monotonic() + limit_ns / 1e9
        drafters = {self._drafter(round_.ask.sequence) for round_ in rounds}
        for source in (*self._local, *drafters):
            if asked := _asking(source.proposer, rounds):
                started = time.monotonic_ns()
                source.proposer.prepare([round_.ask for round_, _ in asked], deadline)
                for round_, offer in asked:
                    offer.tree = round_.ask.draft(only=source.proposer)
                _charge([offer for _, offer in asked], time.monotonic_ns() - started)
        for round_ in rounds:
            trees = {source: offer.tree for source, offer in round_.offers.items() if offer.tree}
            # A lookup would go on below another's tree, but none has anything to add to its own.
            if len(trees) == 1 and (
                len(round_.offers) == 1 or next(iter(trees)).proposer.is_lookup
            ):
                [round_.ask.sequence.draft] = trees.values()
            else:
                round_.ask.sequence.draft = round_.ask.draft()
            round_.composed = True

    def _drafter(self, sequence: Sequence) -> DrafterSource:
        return self._sources[sequence].drafter

    def _due(self) -> list[Sequence]:
        """Those whose drafts the next step wants."""
        return [each for each in self._awaited if not (each.in_transit or each.deferred)]

    def _defer_half(self) -> None:
        """Defers the sequences whose drafts were asked for last and have not come."""
        decoding = [sequence for sequence in self._sources if sequence.is_decoding]
        drafting = [s for s in decoding if s in self._awaited and not s.deferred]  # never twice
        deferred = set(sorted(drafting, key=lambda s: -s.stepped_ns)[: len(decoding) // 2])
        for sequence in self._sources:
            sequence.deferred = sequence in deferred


def _asking(proposer: Proposer[Sequence], rounds: list[Round]) -> list[tuple[Round, Offer]]:
    return [
        (round_, offer)
        for round_ in rounds
        for source, offer in round_.offers.items()
        if source.proposer is proposer
    ]


def _charge(offers: list[Offer], ns: int) -> None:
    for offer in offers:
        offer.ns += ns // len(offers)


def _is_foretold(ask: Ask[Sequence]) -> bool:
    trees = (ask.draft(only=proposer) for proposer in ask.proposers if proposer.is_per_request)
    return any(tree and min(tree.path_probs()) > _SURE for tree in trees)
