"""The verifier's loop: receive, schedule, execute, update, reply."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from draftmesh.runtime.telemetry.logs import about
from draftmesh.runtime.transport import answering_fingerprint
from draftmesh.runtime.transport.inbox import Inbox, Stream
from draftmesh.v1.common_pb2 import Open, Timings
from draftmesh.v1.verifier_pb2 import ChangeStep, Heartbeat, Update, VerifyRequest, VerifyResponse
from verifier_svc import telemetry
from verifier_svc.crash_trials import isolate_suspect
from verifier_svc.grammar_recovery import restart_failed_grammars
from verifier_svc.handoffs import Handoffs
from verifier_svc.liveness import Liveness
from verifier_svc.rank_placement import choose_dp_rank
from verifier_svc.runner import Output, Runner
from verifier_svc.scheduler import Chunk, Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.session import OtherWeights, Session
from verifier_svc.speculation.drafter import GatewayDrafter
from verifier_svc.speculation.speculator import Speculator
from verifier_svc.switchboard import Switchboard

log = logging.getLogger(__name__)

Gateway = Stream[VerifyResponse]
_IDLE_SECONDS = 0.1  # polling interval for events with no message: SIGTERM, lease expiry


class Engine:
    def __init__(
        self,
        inbox: Inbox[VerifyRequest, VerifyResponse],
        schedulers: list[Scheduler],
        runner: Runner,
        speculator: Speculator,
        liveness: Liveness,
        make_session: Callable[[], Session],
    ) -> None:
        """There is a scheduler for each pool, so one unless attention is data-parallel."""
        self._inbox = inbox
        self._schedulers = schedulers
        self._runner = runner
        self._speculator = speculator
        self.liveness = liveness
        self._handoffs = Handoffs([scheduler.pool for scheduler in schedulers], inbox.wake)
        self._sessions: dict[Gateway, Session] = defaultdict(self._new_session)
        self._drafters: dict[Gateway, GatewayDrafter] = defaultdict(speculator.new_drafter)
        self._owners: dict[Sequence, Gateway] = {}
        self._make_session = make_session
        self._switchboard = Switchboard()
        self.cache_usage: Callable[[bool], float] = lambda is_idle: 0  # see `CacheUsage.read`
        self._weights: tuple[str, Mapping[str, str]] = ("", {})  # see `Session.serve`
        # For `between_turns` to take. None is a stream's end.
        self.change_steps: deque[tuple[Gateway, ChangeStep | None]] = deque()
        self._last_step = time.monotonic()

    def run(self, drain_seconds: float, between_turns: Callable[[], None]) -> None:
        """Steps until SIGTERM, then until no sequence is open or `drain_seconds` have passed."""
        while (terminated := self.liveness.terminated()) is None or (
            self._owners and time.monotonic() < terminated + drain_seconds
        ):
            self.turn()
            between_turns()

    def serve(self, fingerprint: str, adapters: Mapping[str, str]) -> None:
        """Sets the weights that sequences may name. Those of the open ones must be among them."""
        self._weights = fingerprint, adapters
        for session in self._sessions.values():
            session.serve(*self._weights)

    def step_with(self, runner: Runner, speculator: Speculator) -> None:
        """For another target. No sequence may be open."""
        self._runner, self._speculator = runner, speculator
        self._drafters = defaultdict(speculator.new_drafter)

    def fingerprints_in_use(self) -> set[str]:
        """A sequence that names none counts as on the model's."""
        return {answering_fingerprint(each.request) or self._weights[0] for each in self._owners}

    def turn(self) -> None:
        """Makes a step, or else waits a little for work."""
        watch = telemetry.Stopwatch()
        self._receive(0)
        self._speculator.await_drafts(self._receive)
        watch.lap("draft_wait_ns")
        self.liveness.working = any(each.running or each.waiting for each in self._schedulers)
        self._speculator.compose()
        started_ns = watch.lap("head_ns")
        chunks = self._schedule(started_ns)
        watch.lap("plan_ns")
        if not chunks:
            self._idle()
            return
        if computing := [chunk for chunk in chunks if not chunk.tile]:
            self._step(computing, watch, started_ns)
        for chunk in chunks:  # after the reply, so that the drafter works meanwhile
            if chunk.tile:
                self._runner.encode(chunk)
                self._last_step = time.monotonic()

    def _step(self, chunks: list[Chunk], watch: telemetry.Stopwatch, started_ns: int) -> None:
        outputs = self._runner.execute(chunks)
        watch.lap("execute_ns")
        self._last_step = time.monotonic()
        samplers, wake = self._runner.samplers, self._inbox.wake
        if outputs := restart_failed_grammars(outputs, samplers, self._schedulers, wake):
            updates = self._update(outputs, watch)
            telemetry.record_step([output.chunk for output in outputs], updates, started_ns)
            self._reply(updates, watch.timings)

    def heartbeat(self, gateway: Gateway) -> VerifyResponse:
        """Called from the gateway's own thread."""
        session = self._sessions.get(gateway)
        waiting = [sequence for each in self._schedulers for sequence in each.waiting[:]]
        heartbeat = Heartbeat(
            other_sequences=max(0, len(self._owners) - (len(session.sequences) if session else 0)),
            draining=self.liveness.terminated() is not None,
            stalled=self.liveness.stalled(),
            waiting_sequences=sum(self._owners.get(each) is gateway for each in waiting),
            cache_usage=self.cache_usage(not self._owners),
        )
        return VerifyResponse(heartbeat=heartbeat)

    def _new_session(self) -> Session:
        session = self._make_session()
        session.serve(*self._weights)
        return session

    def _receive(self, timeout: float | None) -> None:
        for gateway, message in self._inbox.receive(timeout):
            session, drafter = self._sessions[gateway], self._drafters[gateway]
            if message is None:
                message = VerifyRequest(closes=session.sequences)
                del self._sessions[gateway], self._drafters[gateway]
                self.change_steps.append((gateway, None))
                self._switchboard.remove(gateway)
            self._switchboard.take(gateway, message)
            self.change_steps += [(gateway, step) for step in message.change_steps]
            for sequence_id in message.closes:
                self._close(session, sequence_id)
            if updates := [u for o in message.opens if (u := self._open(gateway, session, o))]:
                self._send(gateway, updates, Timings())
            for draft in message.drafts:
                self._speculator.receive(drafter, session.sequences.get(draft.sequence_id), draft)
        for sequence in self._handoffs.arrivals():
            self._schedulers[sequence.dp_rank].add(sequence)

    def _open(self, gateway: Gateway, session: Session, request: Open) -> Update | None:
        update = Update(sequence_id=request.sequence_id)
        try:
            sequence = session.open(request)
        except ValueError as error:
            update.refusal, update.retryable = str(error), isinstance(error, OtherWeights)
            return update
        self.liveness.working = True  # a hung lookup is a stall
        if (dp_rank := choose_dp_rank(sequence, self._schedulers, self._owners)) is None:
            del session.sequences[request.sequence_id]
            update.declined = True
            return update
        sequence.dp_rank, self._owners[sequence] = dp_rank, gateway
        sequence.compiling = self._runner.samplers.compiling(request)
        if sequence.compiling and not sequence.compiling.done():
            sequence.compiling.add_done_callback(lambda _: self._inbox.wake())
        if len(session.sequences) == 1:  # the session was idle, which is not waiting time
            session.stepped_ns = time.monotonic_ns()
        if request.HasField("lease"):
            self._handoffs.pull(sequence)
        else:
            self._schedulers[dp_rank].add(sequence)
        self._speculator.open(sequence, self._drafters[gateway], update)
        return update if request.generated_token_ids else None

    def _close(self, session: Session, sequence_id: int) -> None:
        if sequence := session.sequences.pop(sequence_id, None):
            del self._owners[sequence]
            self._speculator.close(sequence)
            self._runner.samplers.close(sequence)
            self._handoffs.close(sequence)
            self._schedulers[sequence.dp_rank].remove(sequence)
            sequence.trace.close()
            request, tokens = sequence.request, len(sequence.tokens) - sequence.opening_length
            log.info("closed", extra=about(request.request_id, request.traceparent, tokens=tokens))

    def _schedule(self, now_ns: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        for scheduler in self._schedulers:
            prefill_rows = self._speculator.policy.prefill_rows() if scheduler.has_prompts else 0
            if planned := scheduler.plan(prefill_rows):
                chunks += planned
                scheduler.pool.keep_spare(len(scheduler.running))
            elif not (scheduler.loading or any(each.deferred for each in scheduler.running)):
                scheduler.pool.release_spares()
                if scheduler.running:  # out of blocks: free those that incoming transfers hold
                    self._handoffs.cancel_pulls()
        chunks = isolate_suspect(chunks, lambda s, u: self._send(self._owners[s], [u], Timings()))
        for sequence in (chunk.sequence for chunk in chunks):
            sequence.started_ns, sequence.stepped_ns = sequence.started_ns or now_ns, now_ns
        return chunks

    def _update(self, outputs: list[Output], watch: telemetry.Stopwatch) -> dict[Sequence, Update]:
        """Appends the new tokens, begins the next rounds, and commits the caches."""
        updates: dict[Sequence, Update] = {}
        for output in outputs:
            if update := self._runner.advance(output):
                updates[output.sequence] = update
        self._runner.keep_paths(outputs)
        self._speculator.end_rounds(outputs, updates, watch.timings, self._pending_prefills())
        watch.lap("commit_ns")
        self._speculator.begin_rounds(outputs, updates)
        watch.lap("head_ns")
        for chunk in (output.chunk for output in outputs):
            self._schedulers[chunk.sequence.dp_rank].commit(chunk)
            if chunk.samples_first:
                self._after_first_token(chunk.sequence, updates[chunk.sequence])
        watch.lap("commit_ns")
        return updates

    def _pending_prefills(self) -> int:
        """Counts prompts about to join the batch, including those still unread in the inbox."""
        coming = sum(len(request.opens) for request in self._inbox.peek())
        return sum(
            each.pending_prefills(coming // len(self._schedulers)) for each in self._schedulers
        )

    def _after_first_token(self, sequence: Sequence, update: Update) -> None:
        update.admission.CopyFrom(sequence.admission)
        if sequence.request.hand_off and not sequence.ended:
            if (draft := self._speculator.draft_to_hand_over(sequence)).token_ids:
                update.head_draft.CopyFrom(draft)
            update.lease.CopyFrom(self._handoffs.lend(sequence))
            self._schedulers[sequence.dp_rank].remove(sequence)

    def _idle(self) -> None:
        # A slow disk is no stall: a load has its own time limit.
        self.liveness.working &= not any(s.loading or s.releasing for s in self._schedulers)
        if any(sequence.deferred for sequence in self._owners):  # the next turn runs them
            return
        if not self.liveness.working:
            self._last_step = time.monotonic()
        elif time.monotonic() - self._last_step > self.liveness.stall_seconds / 2:
            self._refuse_oldest()
        self._receive(_IDLE_SECONDS)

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
        for gateway, batch in by_gateway.items():
            session = self._sessions[gateway]
            timings.waiting_ns = max(0, now - session.stepped_ns - timed_ns)
            session.stepped_ns = now
            self._send(gateway, batch, timings)

    def _send(self, gateway: Gateway, updates: list[Update], timings: Timings) -> None:
        timeout_ns = self._speculator.policy.timeout_ns()
        gateway.send(VerifyResponse(updates=updates, timings=timings, draft_timeout_ns=timeout_ns))
