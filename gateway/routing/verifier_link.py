from collections.abc import Callable

from draftmesh.runtime.transport import OPEN_BYTES, dropped_fingerprints
from draftmesh.runtime.transport.interface import VERIFY
from draftmesh.v1.common_pb2 import Draft, Hello, Open, WeightSet
from draftmesh.v1.verifier_pb2 import (
    ChangeReport,
    ChangeStep,
    Heartbeat,
    PeerMessage,
    Staged,
    VerifyRequest,
    VerifyResponse,
)
from gateway.routing.link import Link
from gateway.routing.peers import GATEWAY_ID, Peers
from gateway.routing.rounds import Rounds

BASE = ""  # the adapter name of the base model


class VerifierLink(Link[VerifyRequest, VerifyResponse]):
    method = VERIFY

    def __init__(
        self,
        address: str,
        hello: Hello,
        on_change: Callable[[], None],
        on_step: Callable[["VerifierLink", VerifyResponse], None],
        on_lost: Callable[["VerifierLink", bool], None],
        on_new_weights: Callable[["VerifierLink", dict[str, str]], None],
        peers: Peers,
        expects_changes: bool,
    ) -> None:
        super().__init__(address, hello, on_change)
        self._peers = peers
        self._expects_changes = expects_changes
        self._on_step = on_step
        self._on_lost = on_lost
        self._on_new_weights = on_new_weights  # takes the fingerprints that it had
        self._heartbeat: Heartbeat | None = None
        self.rounds = Rounds()
        self._opens: dict[int, Open] = {}
        self._peer_messages: list[PeerMessage] = []
        self._unsent = VerifyRequest()
        self.outdated = False  # it came with weights from before a change; `Changes` keeps this
        self.staging = False  # it has yet to reply to `stage`
        self.staged: Staged | None = None  # that reply, unless the verifier has been lost since
        self.coming: Hello | None = None  # its greeting once the committed change is made
        self.released = False  # for that change

    @property
    def ready(self) -> bool:
        return self._heartbeat is not None and not self._heartbeat.draining and not self.outdated

    @property
    def draining(self) -> bool:
        return self._heartbeat is not None and self._heartbeat.draining

    @property
    def dropping(self) -> set[str]:
        """The fingerprints that the committed change takes away."""
        return dropped_fingerprints(self.peer_hello, self.coming) if self.coming else set()

    @property
    def load(self) -> int:
        return super().load + (self._heartbeat.other_sequences if self._heartbeat else 0)

    @property
    def waiting(self) -> int:
        """Of this gateway's sequences."""
        return min(len(self.sequences), self._heartbeat.waiting_sequences if self._heartbeat else 0)

    @property
    def cache_usage(self) -> float:
        return self._heartbeat.cache_usage if self._heartbeat else 0

    @property
    def fingerprints(self) -> dict[str, str]:
        """By adapter name."""
        return {BASE: self.peer_hello.model_fingerprint, **self.peer_hello.adapters}

    def shares_blocks_with(self, other: "VerifierLink") -> bool:
        """A hand-off needs that. A failover needs only the same answers."""
        ours, its = self.peer_hello, other.peer_hello
        return (ours.block_fingerprint, ours.block_size) == (its.block_fingerprint, its.block_size)

    def open(self, request: Open) -> None:
        self._opens[request.sequence_id] = request
        self._write_soon()

    def close(self, sequence_id: int) -> None:
        if self.up and self._opens.pop(sequence_id, None) is None:
            self._unsent.closes.append(sequence_id)
            self._write_soon()

    def send_draft(self, draft: Draft) -> None:
        self._unsent.drafts.append(draft)
        self._write_soon()

    def stage(self, weights: WeightSet) -> None:
        self.staging, self.staged = self.up, None
        self.send_change(ChangeStep(stage=weights))

    def release(self) -> None:
        assert self.coming
        self.released = True
        self.send_change(ChangeStep(release=self.coming.weights.version))

    def send_change(self, step: ChangeStep) -> None:
        if self.up:
            self._unsent.change_steps.append(step)
            self._write_soon()

    def received(self, response: VerifyResponse) -> None:
        super().received(response)
        if response.hello.HasField("weights"):
            self.send_change(ChangeStep(watch=True))
            if self._expects_changes:
                self.send_change(ChangeStep(expect=True))
        if response.hello.passes_peer_messages:
            self._unsent.gateway_id = GATEWAY_ID
            self._peers.connected(self._send_to_peer)
            self._write_soon()

    def next_request(self) -> VerifyRequest | None:
        request, self._unsent = self._unsent, VerifyRequest()
        size = 0
        while self._opens and size < OPEN_BYTES:
            request.opens.append(self._opens.pop(next(iter(self._opens))))
            size += request.opens[-1].ByteSize()
        while self._peer_messages and size < OPEN_BYTES:  # a few could exceed a message's limit
            request.peer_messages.append(self._peer_messages.pop(0))
            size += request.peer_messages[-1].ByteSize()
        if self._opens or self._peer_messages:
            self._write_soon()
        return request if request.ListFields() else None

    def _send_to_peer(self, message: PeerMessage) -> None:
        if self.up:
            self._peer_messages.append(message)
            self._write_soon()

    def _expected_silence(self) -> float:
        return 0

    def _handle(self, response: VerifyResponse) -> None:
        if response.HasField("change"):
            self._take_report(response.change)
            self._on_change()
        elif response.HasField("peer_message"):
            self._peers.received(self._send_to_peer, response.peer_message)
        elif not response.HasField("heartbeat"):
            self._on_step(self, response)
        elif response.heartbeat.stalled:
            self._hang_up()
        else:
            was_ready, self._heartbeat = self.ready, response.heartbeat
            if self.ready != was_ready:
                self._on_change()

    def _take_report(self, report: ChangeReport) -> None:
        if report.HasField("staged"):
            self.staging, self.staged = False, report.staged
            return
        coming = report.coming if report.HasField("coming") else None
        self.released &= coming == self.coming
        self.coming = coming
        if report.hello.weights.version != self.peer_hello.weights.version:
            before, self.peer_hello = self.fingerprints, report.hello
            self._on_new_weights(self, before)

    def _lost(self) -> None:
        crashed = self.ready  # it had not begun to drain
        self._opens, self._unsent, self._heartbeat = {}, VerifyRequest(), None
        self.staging, self.staged, self.coming, self.released = False, None, None, False
        self._peer_messages.clear()
        self._peers.lost(self._send_to_peer)
        self._on_lost(self, crashed)
