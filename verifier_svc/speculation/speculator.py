"""Owns each sequence's rounds, from its open to its close. Nothing else writes a draft."""

import time
from collections.abc import Callable, Iterable

from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.proposer import Proposer
from draftmesh.v1.common_pb2 import Draft, Timings
from draftmesh.v1.verifier_pb2 import Update
from verifier_svc import telemetry
from verifier_svc.runner import Output
from verifier_svc.sequence import Sequence
from verifier_svc.speculation.accounts import Account
from verifier_svc.speculation.drafter import GatewayDrafter, HandedOver, tree_of
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.round import Offer, Round

_SURE = 0.75  # if each node that a request's own proposer offers is likelier, no model is asked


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
        self._handed_over = HandedOver("hand-off")
        self._local = {each: policy.new_account() for each in (*proposers, self._handed_over)}
        # Of each sequence: its gateway's drafter, and all its proposers with their accounts.
        self._drafters: dict[Sequence, GatewayDrafter] = {}
        self._accounts: dict[Sequence, dict[Proposer[Sequence], Account]] = {}
        self._rounds: dict[Sequence, Round] = {}
        self._awaited: set[Sequence] = set()  # the drafter's draft has not come
        # For one sequence, in the last step with no prefill.
        self._observing_ns: dict[Proposer[Sequence], int] = {}

    def new_drafter(self) -> GatewayDrafter:
        """For a gateway's stream."""
        return GatewayDrafter(self.policy.new_account())

    def open(self, sequence: Sequence, drafter: GatewayDrafter, update: Update) -> None:
        """A resumed sequence drafts at once, so `update` may get a budget."""
        own = {each: self.policy.new_account() for each in self._local if each.is_per_request}
        self._accounts[sequence] = self._local | own | {drafter: drafter.account}
        self._drafters[sequence], request = drafter, sequence.request
        for proposer in self._local:
            proposer.open(sequence)
        if request.HasField("head_draft"):
            tree = tree_of(request.head_draft, sequence, self._vocab_size)
            self._handed_over.set_tree(sequence, tree)
        if request.generated_token_ids:
            self._begin_round(sequence, update)

    def close(self, sequence: Sequence) -> None:
        for proposer in self._accounts.pop(sequence):
            proposer.close(sequence)
        del self._drafters[sequence]
        self._rounds.pop(sequence, None)
        self._awaited.discard(sequence)

    def receive(self, drafter: GatewayDrafter, sequence: Sequence | None, draft: Draft) -> None:
        """Takes the draft if it is awaited. A late one counts until its successor comes."""
        drafter.misses = 0
        if sequence is None or sequence not in self._awaited:
            return
        round_ = self._rounds[sequence]
        drafter.set_tree(sequence, tree_of(draft, sequence, self._vocab_size))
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
        while due := [each for each in self._due() if self._drafters[each].is_awaited]:
            offers = [self._rounds[each].offers[self._drafters[each]] for each in due]
            timeout_ns, now = self.policy.timeout_ns(), time.monotonic_ns()
            left = None if timeout_ns is None else (started + timeout_ns - now) / 1e9
            if left is not None and left <= 0:
                break
            receive(left)
            _charge(offers, time.monotonic_ns() - now)
        late = self._due()
        for sequence in late:
            self._awaited.remove(sequence)
            self._rounds[sequence].offers[self._drafters[sequence]].late = True
            telemetry.LATE_DRAFTS.inc()
        for drafter in {self._drafters[sequence] for sequence in late}:
            drafter.misses += 1

    def compose(self) -> None:
        """Gives each sequence of the next step its draft, of all that its proposers guess."""
        rounds = [
            round_
            for sequence, round_ in self._rounds.items()
            if round_.offers and not round_.composed
            if not (sequence.deferred or sequence.request.hand_off)
        ]
        self._compose(rounds)

    def draft_to_hand_over(self, sequence: Sequence) -> Draft:
        """Of the proposers that the decoding verifier cannot ask before its first step."""
        round_ = self._rounds[sequence]
        round_.leave_out([each for each in round_.offers if _needs_no_model(each)])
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
        self.policy.record_step(chunks, timings, pending_prefills, self._rounds)
        for output in outputs:
            if new_tokens := output.new_tokens:
                for proposer in self._accounts[sequence := output.sequence]:
                    proposer.advance(sequence, new_tokens)
                if (round_ := self._rounds.get(sequence)) and round_.offers:
                    updates[sequence].draft_late = any(each.late for each in round_.offers.values())

    def begin_rounds(self, outputs: list[Output], updates: dict[Sequence, Update]) -> None:
        """Puts the next budgets into `updates`, and lets the proposers read the step's outputs."""
        rounds = [
            self._begin_round(sequence, update)
            for sequence, update in updates.items()
            if update.token_ids and not sequence.ended
        ]
        rounds = [round_ for round_ in rounds if round_.offers]
        outputs = [output for output in outputs if not output.sequence.refused]
        only_decodes = all(output.chunk.end - output.chunk.start == 1 for output in outputs)
        for proposer in self._local if outputs else ():
            asked, started = [r for r in rounds if proposer in r.offers], time.monotonic_ns()
            proposer.observe(outputs, [*asked])
            share_ns = (time.monotonic_ns() - started) // max(1, len(asked))
            if only_decodes and asked:
                self._observing_ns[proposer] = share_ns
            # A head passes over prompts even if it is not asked, so that is no cost of a draft.
            for offer in (round_.offers[proposer] for round_ in asked):
                offer.ns += min(share_ns, self._observing_ns.get(proposer, share_ns))

    def _begin_round(self, sequence: Sequence, update: Update) -> Round:
        policy, drafter = self.policy, self._drafters[sequence]
        last = self._rounds.get(sequence)
        offer = last.offers.get(drafter) if last else None
        if last and offer and offer.declines_prefill and is_priced(last.budget):
            drafter.pause(sequence)
        budget = policy.budget(sequence)
        round_ = self._rounds[sequence] = Round(sequence, budget, {})
        self._awaited.discard(sequence)
        if not budget.tokens:
            return round_
        selective = policy.is_selective(budget)
        for proposer, account in self._accounts[sequence].items():
            if proposer.drafts_for(sequence) and (not selective or policy.is_in_credit(account)):
                round_.offers[proposer] = Offer(account)
        if _is_foretold(round_):  # no model's pass could add enough to pay
            round_.leave_out([each for each in round_.offers if not _needs_no_model(each)])
        if drafter in round_.offers:
            self._awaited.add(sequence)
            update.budget.CopyFrom(budget)
            if selective:
                update.budget.prefill_ns = policy.worth_prefilling_ns(sequence, drafter.account)
        return round_

    def _compose(self, rounds: list[Round]) -> None:
        limit_ns = self.policy.drafting_ns()
        deadline = None if limit_ns is None else time.monotonic() + limit_ns / 1e9
        for proposer in (*self._local, *{self._drafters[round_.sequence] for round_ in rounds}):
            if asked := [round_ for round_ in rounds if proposer in round_.offers]:
                started = time.monotonic_ns()
                offers = [round_.offers[proposer] for round_ in asked]
                self._prepare(proposer, asked, deadline)
                for round_, offer in zip(asked, offers, strict=True):
                    offer.tree = round_.draft(only=proposer)
                _charge(offers, time.monotonic_ns() - started)
        for round_ in rounds:
            round_.sequence.draft, round_.composed = round_.merged_tree(), True

    def _prepare(
        self, proposer: Proposer[Sequence], rounds: list[Round], deadline: float | None
    ) -> None:
        prefilling = rounds if proposer.prefills else []
        for round_ in prefilling:
            if self.policy.is_selective(round_.budget):
                account = round_.offers[proposer].account
                round_.budget.prefill_ns = self.policy.worth_prefilling_ns(round_.sequence, account)
        proposer.prepare([*rounds], deadline)
        for round_ in prefilling:
            round_.offers[proposer].prefill_ns = round_.prefill_ns

    def _due(self) -> list[Sequence]:
        """Those whose drafts the next step wants."""
        return [each for each in self._awaited if not (each.in_transit or each.deferred)]

    def _defer_half(self) -> None:
        """Defers the sequences whose drafts were asked for last and have not come."""
        decoding = [sequence for sequence in self._drafters if sequence.is_decoding]
        drafting = [s for s in decoding if s in self._awaited and not s.deferred]  # never twice
        deferred = set(sorted(drafting, key=lambda s: -s.stepped_ns)[: len(decoding) // 2])
        for sequence in self._drafters:
            sequence.deferred = sequence in deferred


def _charge(offers: list[Offer], ns: int) -> None:
    for offer in offers:
        offer.ns += ns // len(offers)


def _needs_no_model(proposer: Proposer[Sequence]) -> bool:
    return proposer.is_lookup or proposer.is_per_request


def _is_foretold(round_: Round) -> bool:
    trees = (round_.draft(only=proposer) for proposer in round_.offers if proposer.is_per_request)
    return any(tree and min(tree.path_probs()) > _SURE for tree in trees)
