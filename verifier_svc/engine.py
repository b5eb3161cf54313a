"""The verifier's loop: receive, plan, execute, commit, reply."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from draftmesh.drafting.tree_builder import slots_wanted
from draftmesh.runtime.telemetry.logs import about
from draftmesh.runtime.transport.inbox import Inbox, Stream
from draftmesh.v1.common_pb2 import Open, Timings
from draftmesh.v1.verifier_pb2 import Heartbeat, Update, VerifyRequest, VerifyResponse
from verifier_svc import telemetry
from verifier_svc.draft_policy import DraftPolicy
from verifier_svc.handoffs import Handoffs
from verifier_svc.liveness import Liveness
from verifier_svc.round import Offer, Source
from verifier_svc.runner import Output, Runner
from verifier_svc.scheduler import Chunk, Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.session import Session
from verifier_svc.sources.composer import Composer

log = logging.getLogger(__name__)

Gateway = Stream[VerifyResponse]
FLUSH_SECONDS = 0.05  # lets a message be sent before a step that may crash the process
_IDLE_SECONDS = 0.1  # polling interval for events with no message: SIGTERM, lease expiry


class Engine:
    def __init__(
        self,
        inbox: Inbox[VerifyRequest, VerifyResponse],
        schedulers: list[Scheduler],
        runner: Runner,
        policy: DraftPolicy,
        liveness: Liveness,
        make_session: Callable[[], Session],
        overlap: bool = False,
        composer: Composer | None = None,
    ) -> None:
        """There is a scheduler for each pool, so one unless attention is data-parallel."""
        self._inbox = inbox
        self._schedulers = schedulers
        self._overlap = overlap
        self._runner = runner
        self._policy = policy
        self._composer = composer or Composer()
        self._liveness = liveness
        self._handoffs = Handoffs([scheduler.pool for scheduler in schedulers], inbox.wake)
        self._sessions: dict[Gateway, Session] = defaultdict(make_session)
        self._owners: dict[Sequence, Gateway] = {}
        self._last_step = time.monotonic()
        self._head_draft_ns: int | None = None  # for one sequence, in the last step with no prefill

    def run(self, drain_seconds: float) -> None:
        """Steps until SIGTERM, then until no sequence is open or `drain_seconds` have passed."""
        while (terminated := self._liveness.terminated()) is None or (
            self._owners and time.monotonic() < terminated + drain_seconds
        ):
            self.turn()
        for gateway in self._sessions:
            gateway.end()

    def turn(self) -> None:
        """Makes a step, or else waits a little for work."""
        if self._step(self._await_drafts()):
            self._last_step = time.monotonic()
            return
        # The next turn runs the deferred ones.
        if any(sequence.deferred for sequence in self._owners):
            return
        if not self._liveness.working:
            self._last_step = time.monotonic()
        elif time.monotonic() - self._last_step > self._liveness.stall_seconds / 2:
            self._refuse_oldest()
        self._receive(_IDLE_SECONDS)

    def heartbeat(self, gateway: Gateway) -> VerifyResponse:
        """Called from the gateway's own thread."""
        session = self._sessions.get(gateway)
        heartbeat = Heartbeat(
            other_sequences=max(0, len(self._owners) - (len(session.sequences) if session else 0)),
            draining=self._liveness.terminated() is not None,
            stalled=self._liveness.stalled(),
        )
        return VerifyResponse(heartbeat=heartbeat)

    def _receive(self, timeout: float | None) -> None:
        for gateway, message in self._inbox.receive(timeout):
            session = self._sessions[gateway]
            if message is None:
                message = VerifyRequest(closes=session.sequences)
                del self._sessions[gateway]
            for sequence_id in message.closes:
                self._close(session, sequence_id)
            if updates := [u for o in message.opens if (u := self._open(gateway, session, o))]:
                self._send(gateway, updates, Timings())
            for draft in message.drafts:
                self._policy.record_answer(session)
                session.accept(draft)
        for sequence in self._handoffs.arrivals():
            self._schedulers[sequence.dp_rank].add(sequence)

    def _step(self, draft_wait_ns: int) -> bool:
        """Plans, executes and commits one step. False if nothing could be scheduled."""
        self._liveness.working = any(each.running or each.waiting for each in self._schedulers)
        composing_ns, started = self._compose(), time.monotonic_ns()
        chunks = [chunk for scheduler in self._schedulers for chunk in self._plan(scheduler)]
        if not chunks:
            # A slow disk is no stall: a load has its own time limit.
            self._liveness.working &= not any(s.loading or s.releasing for s in self._schedulers)
            return False
        chunks = [chunk for chunk in chunks if chunk.sequence.on_trial][:1] or chunks
        self._begin([chunk.sequence for chunk in chunks], started)
        planned = time.monotonic_ns()
        outputs = self._runner.execute(chunks)
        executed = time.monotonic_ns()
        if restarted := self._restart_grammars(chunks, outputs):
            outputs = [output for output in outputs if output.chunk.sequence not in restarted]
            if not (chunks := [output.chunk for output in outputs]):
                return True
        timings = Timings(
            draft_wait_ns=draft_wait_ns, plan_ns=planned - started, execute_ns=executed - planned
        )
        updates: dict[Sequence, Update] = {}
        for chunk, output in zip(chunks, outputs, strict=True):
            if update := self._runner.advance(chunk, output):
                update.draft_late = chunk.sequence.round.late
                updates[chunk.sequence] = update
        self._runner.keep_paths(outputs)
        self._composer.learn(chunks, partial(self._runner.runners_up, outputs))
        telemetry.record_sources(
            self._policy.record_step(chunks, timings, self._pending_prefills())
        )
        going_on = [s for s, update in updates.items() if update.token_ids and not s.ended]
        for sequence in going_on:
            self._begin_round(sequence, updates[sequence])
        head_ns = self._run_head(chunks, outputs, going_on)
        for chunk in chunks:
            self._schedulers[chunk.sequence.dp_rank].commit(chunk)
            if chunk.samples_first:
                self._after_first_token(chunk.sequence, updates[chunk.sequence])
        ended = time.monotonic_ns()
        timings.commit_ns, timings.head_ns = ended - executed - head_ns, composing_ns + head_ns
        telemetry.record_step(chunks, updates, started, ended)
        self._reply(updates, timings)
        return True

    def _restart_grammars(self, chunks: list[Chunk], outputs: list[Output]) -> list[Sequence]:
        """Preempts the sequences whose shared lexer has failed, until each has one of its own.

        Other requests and rejected drafts fill that lexer too, so only a second failure counts.
        """
        failed = [
            sequence
            for chunk, output in zip(chunks, outputs, strict=True)
            if (sequence := chunk.sequence).request.grammar and not sequence.own_lexer
            if output.grammar_failed
        ]
        for sequence in failed:
            sequence.own_lexer = True
            sequence.compiling = self._runner.sampler_of.recompiling(sequence)
            sequence.compiling.add_done_callback(lambda _: self._inbox.wake())
            self._schedulers[sequence.dp_rank].remove(sequence)
            self._schedulers[sequence.dp_rank].add(sequence)
        return failed

    def _compose(self) -> int:
        """Makes the drafts for this step. Returns how long it took, in ns."""
        started = time.monotonic_ns()
        sequences = [s for s in self._owners if s.round.offers and not s.round.composed]
        if wanted := [s for s in sequences if not (s.deferred or s.request.hand_off)]:
            self._composer.compose(wanted, self._reserve)
        return time.monotonic_ns() - started

    def _reserve(self, sequence: Sequence, guesses: int) -> int:
        return self._schedulers[sequence.dp_rank].reserve(sequence, guesses)

    def _begin_round(self, sequence: Sequence, update: Update) -> None:
        session, own = self._sessions[self._owners[sequence]], self._composer.sources
        own += [Source.HEAD] * self._runner.has_head
        if sequence.own_lexer:  # the others would fill it with masks for nodes that are rejected
            own = [source for source in own if source == Source.LOOKUP]
        sequence.round = self._policy.next_round(sequence, session, own)
        asked = Source.DRAFTER in sequence.round.offers and not sequence.request.hand_off
        session.ask(update.sequence_id, asked)
        if asked:
            update.budget.CopyFrom(sequence.round.budget)

    def _plan(self, scheduler: Scheduler) -> list[Chunk]:
        if chunks := scheduler.plan(self._policy.prefill_rows()):
            scheduler.pool.keep_spare(len(scheduler.running))
        elif not (scheduler.loading or any(sequence.deferred for sequence in scheduler.running)):
            scheduler.pool.rest()
            if scheduler.running:  # out of blocks: free those that incoming transfers hold
                self._handoffs.cancel_pulls()
        return chunks

    def _begin(self, sequences: list[Sequence], now: int) -> None:
        for sequence in sequences:
            if sequence.on_trial and not sequence.started_ns:
                begun = Update(sequence_id=sequence.request.sequence_id, trial_begun=True)
                self._send(self._owners[sequence], [begun], Timings())
                time.sleep(FLUSH_SECONDS)
            sequence.started_ns, sequence.stepped_ns = sequence.started_ns or now, now

    def _pending_prefills(self) -> int:
        """Counts prompts about to join the batch, including those still unread in the inbox."""
        coming = sum(len(request.opens) for request in self._inbox.peek())
        return sum(
            each.pending_prefills(coming // len(self._schedulers)) for each in self._schedulers
        )

    def _run_head(
        self, chunks: list[Chunk], outputs: list[Output], going_on: list[Sequence]
    ) -> int:
        """Returns how long it took, in ns."""
        if not self._runner.has_head:
            return 0
        started = time.monotonic_ns()
        asks = {s: s.round.budget for s in going_on if Source.HEAD in s.round.offers}
        for sequence, budget in asks.items():
            self._reserve(sequence, slots_wanted(budget))
        trees, spent_ns = self._runner.draft(outputs, asks), time.monotonic_ns() - started
        if trees and all(chunk.end - chunk.start == 1 for chunk in chunks):
            self._head_draft_ns = spent_ns // len(trees)
        for sequence, tree in trees.items():
            # The head passes over prompts even if it is not asked, so that is no cost of a draft.
            share_ns = min(spent_ns // len(trees), self._head_draft_ns or spent_ns)
            sequence.round.offers[Source.HEAD] = Offer(tree, share_ns)
        return spent_ns

    def _choose_half(self) -> None:
        """Overlaps drafting with verification by deferring up to half of the decoding batch.

        It defers the sequences whose drafts were requested most recently and have not arrived.
        """
        decoding = [s for each in self._schedulers for s in each.running if s.backlog == 1]
        asked = (s for s in decoding if self._sessions[self._owners[s]].is_drafting(s))
        drafting = [s for s in asked if not s.deferred]  # never twice in a row
        resting = set(sorted(drafting, key=lambda s: -s.stepped_ns)[: len(decoding) // 2])
        for sequence in self._owners:
            sequence.deferred = sequence in resting

    def _await_drafts(self) -> int:
        """Returns how long it waited, in ns."""
        started = time.monotonic_ns()
        self._receive(0)
        if self._overlap:
            self._choose_half()
        while due := [
            s for e in self._sessions.values() if self._policy.awaits(e) for s in e.due()
        ]:
            timeout, now = self._policy.timeout_ns(), time.monotonic_ns()
            left = None if timeout is None else (started + timeout - now) / 1e9
            if left is not None and left <= 0:
                break
            self._receive(left)
            share_ns = (time.monotonic_ns() - now) // len(due)
            for sequence in due:
                sequence.round.offers[Source.DRAFTER].ns += share_ns
        for session in self._sessions.values():
            if late := session.stop_waiting():
                self._policy.record_miss(session)
                telemetry.LATE_DRAFTS.inc(late)
        return time.monotonic_ns() - started

    def _open(self, gateway: Gateway, session: Session, request: Open) -> Update | None:
        update = Update(sequence_id=request.sequence_id)
        try:
            sequence = session.open(request)
        except ValueError as error:
            update.refusal = str(error)
            return update
        wanted, self._liveness.working = request.min_cached_tokens, True  # a hung lookup is a stall
        sequence.dp_rank, cached = self._choose_dp_rank(sequence)
        if cached < wanted:
            session.close(request.sequence_id)
            update.declined = True
            return update
        self._owners[sequence] = gateway
        sequence.compiling = self._runner.compiling(request)
        if sequence.compiling and not sequence.compiling.done():
            sequence.compiling.add_done_callback(lambda _: self._inbox.wake())
        if len(session.sequences) == 1:  # the session was idle, which is not waiting time
            session.stepped_ns = time.monotonic_ns()
        if request.HasField("lease"):
            self._handoffs.pull(sequence)
        else:
            self._schedulers[sequence.dp_rank].add(sequence)
        if not request.generated_token_ids:
            return None
        self._begin_round(sequence, update)  # a resumed sequence drafts at once
        if offer := sequence.round.offers.get(Source.HEAD):
            offer.tree = session.tree_of(request.head_draft, sequence)
        return update

    def _choose_dp_rank(self, sequence: Sequence) -> tuple[int, int]:
        """Returns a data-parallel rank for the sequence, and its cached tokens there.

        It takes the least loaded rank, preferring those with a large prefix-cache hit.
        """
        wanted = sequence.request.min_cached_tokens
        if len(self._schedulers) == 1 and not wanted:
            return 0, 0
        hits = [each.pool.lookup(sequence.table, sequence.reusable) for each in self._schedulers]
        enough, loads = wanted or len(sequence.tokens) / 2, Counter(s.dp_rank for s in self._owners)
        dp_rank = min(range(len(hits)), key=lambda n: (hits[n] < enough, loads[n], -hits[n]))
        return dp_rank, hits[dp_rank]

    def _close(self, session: Session, sequence_id: int) -> None:
        if sequence := session.close(sequence_id):
            del self._owners[sequence]
            self._handoffs.close(sequence)
            self._schedulers[sequence.dp_rank].remove(sequence)
            sequence.trace.close()
            request, tokens = sequence.request, len(sequence.tokens) - sequence.opening_length
            log.info("closed", extra=about(request.request_id, request.traceparent, tokens=tokens))

    def _after_first_token(self, sequence: Sequence, update: Update) -> None:
        update.admission.CopyFrom(sequence.admission)
        if sequence.request.hand_off and not sequence.ended:
            update.lease.CopyFrom(self._handoffs.lend(sequence))
            if draft := sequence.round.offers.get(Source.HEAD, Offer()).tree:
                update.head_draft.CopyFrom(draft.to_draft(update.sequence_id, len(sequence.tokens)))
            self._schedulers[sequence.dp_rank].remove(sequence)

    def _refuse_oldest(self) -> None:
        """Fails one sequence when no step has been possible for a long time.

        Any sequence fits the pool and leases expire, so the host must be out of shared memory.
        """
        sequence = next(s for each in self._schedulers for s in each.running + each.waiting)
        sequence.refused = True
        refusal = "the host's shared memory is too full for this request; try again"
        update = Update(sequence_id=sequence.request.sequence_id, refusal=refusal, retryable=True)
        self._reply({sequence: update}, Timings())

    def _reply(self, updates: dict[Sequence, Update], timings: Timings) -> None:
        by_gateway: dict[Gateway, list[Update]] = defaultdict(list)
        for sequence, update in updates.items():
            gateway = self._owners[sequence]
            if sequence.ended:
                self._close(self._sessions[gateway], update.sequence_id)
            by_gateway[gateway].append(update)
        now, timed_ns = time.monotonic_ns(), sum(ns for _, ns in timings.ListFields())
        for gateway, its in by_gateway.items():
            session = self._sessions[gateway]
            timings.waiting_ns = max(0, now - session.stepped_ns - timed_ns)
            session.stepped_ns = now
            self._send(gateway, its, timings)

    def _send(self, gateway: Gateway, updates: list[Update], timings: Timings) -> None:
        timeout_ns = self._policy.timeout_ns()
        gateway.send(VerifyResponse(updates=updates, timings=timings, draft_timeout_ns=timeout_ns))
