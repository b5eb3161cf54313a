"""Relays each round: tokens from verifiers to their requests, and drafts to the verifiers."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from draftmesh.config.options import GatewayOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.transport import answering_fingerprint, streams
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Draft, Hello, Open
from draftmesh.v1.gateway_pb2 import Usage
from draftmesh.v1.verifier_pb2 import Update, VerifyResponse
from gateway.errors import RequestError, Unavailable, no_verifier
from gateway.routing.changes import Changes
from gateway.routing.drafter_link import DrafterLink
from gateway.routing.fingerprints import Fingerprints
from gateway.routing.gate import Gate
from gateway.routing.peers import Peers
from gateway.routing.placement import Placement
from gateway.routing.replicas import Replicas
from gateway.routing.sequence import Sequence, opening_with
from gateway.routing.steps import Steps
from gateway.routing.verifier_link import BASE, VerifierLink

_TICK_SECONDS = 0.25


def _record_of_changes(options: GatewayOptions) -> Path | None:
    name = sha256(options.served_names[0].encode()).hexdigest()[:16]
    return Path(options.run_dir, f"{name}.weights") if options.run_dir else None


class Relay:
    def __init__(self, hello: Hello, options: GatewayOptions, peers: Peers | None = None) -> None:
        """`peers` is shared with the gateway's other models."""
        self.changed = asyncio.Event()  # set when a replica comes or goes
        common = {"hello": hello, "on_change": self._on_change}
        verifier = partial(
            VerifierLink,
            **common,  # type: ignore[arg-type]
            on_step=self._on_step,
            on_lost=self._on_lost,
            on_new_weights=self._on_new_weights,
            peers=peers or Peers(),
            expects_changes=bool(options.admin_key),
        )
        drafter = partial(DrafterLink, **common, on_draft=self._on_draft)  # type: ignore[arg-type]
        self.decoders = Replicas(options.verifier_address, verifier)
        self.prefills = Replicas(options.prefill_address, verifier)
        self.drafters = Replicas(options.drafter_address, drafter)
        groups: dict[str, Replicas[Any]] = {
            "verifier": self.decoders,
            "prefill": self.prefills,
            "drafter": self.drafters,
        }
        self.groups = {role: group for role, group in groups.items() if group}
        self.ticked = time.monotonic()
        self._options = options
        # Under `serve`, the tokenizer and the template here are those of the first weights.
        self._fingerprints = Fingerprints(self.decoders, self.prefills, bool(options.run_dir))
        self.gate = Gate()
        self.changes = Changes(self.decoders, self.prefills, self.gate, _record_of_changes(options))
        self._placement = Placement(
            self.decoders, self.prefills, options.min_prefill_tokens, self._fail
        )
        self._sequences: dict[int, Sequence] = {}
        self._ids = itertools.count(1)

    @property
    def ready(self) -> bool:
        """Whether a verifier can take new answers."""
        return bool(self._fingerprints.verifiers)

    @property
    def load(self) -> int:
        """Open sequences."""
        return len(self._sequences)

    @property
    def waiting(self) -> int:
        """Those of them that a verifier has yet to admit, or that have lost theirs."""
        links = [*self.decoders.links.values(), *self.prefills.links.values()]
        return min(self.load, self._placement.unassigned + sum(link.waiting for link in links))

    @property
    def verifiers(self) -> list[VerifierLink]:
        """The ready decoding ones that have the served weights."""
        return self._fingerprints.verifiers

    @property
    def slots(self) -> int:
        """The sequences that the ready verifiers can run at a time."""
        return sum(link.peer_hello.max_num_seqs for link in self._fingerprints.verifiers)

    @property
    def excluded(self) -> Mapping[object, list[str]]:
        """The replicas that differ, each with the adapters in which it does, or just BASE."""
        return self._fingerprints.excluded

    async def run(self) -> None:
        network = Network(self._options.mesh_tls_dir)
        connect = partial(streams.connect, network, self._options.run_dir)
        groups = (group.run(connect) for group in self.groups.values())
        await asyncio.gather(self._keep_time(), self.changes.run(), *groups)

    def has_room(self, load: int) -> bool:
        return load < max(1, self.slots + self._options.max_num_queued_seqs)

    def verifier_hello(self) -> Hello:
        """The handshake of the ready verifier with the shortest context."""
        hellos = [link.peer_hello for link in self._fingerprints.verifiers]
        if not hellos:
            raise no_verifier()
        return min(hellos, key=lambda hello: hello.max_model_len)

    def adapters(self) -> dict[str, str]:
        """Those that some ready verifier has, with their fingerprints."""
        return {name: each for name, each in self._fingerprints.available.items() if name != BASE}

    def adapter_names(self) -> tuple[str, ...]:
        """A verifier that is down counts, so that its adapters are unavailable and not unknown."""
        names: set[str] = set()
        for link in self.decoders.links.values():
            if link.outdated or self._fingerprints.has_model(link):
                names |= self.changes.adapter_names(link)
        return tuple(sorted(names))

    def tolerate_mismatches(self) -> None:
        """Has workers that do not fit skipped from the start, where they would end the gateway."""
        for group in self.groups.values():
            group.tolerant = True

    def require_one_layout(self) -> None:
        """At start-up, refuses a prefill node whose KV layout no decoding verifier shares."""
        layouts = {link.peer_hello.layout for link in self.decoders.ready()}
        for link in self.prefills.ready() if layouts and not self.prefills.tolerant else ():
            if link.peer_hello.layout not in layouts:
                raise DraftmeshError(
                    f"the prefill node at {link.address} has {link.peer_hello.layout}, and the "
                    f"decoding verifiers {min(layouts)}; a hand-off needs the same on both sides"
                )

    def holds_back(self, adapter: str) -> bool:
        """Whether a new answer would have to wait for a pause or a change to end."""
        return not self.gate.is_open(self._fingerprints.available.get(adapter))

    async def wait_at_gate(self, adapter: str) -> None:
        """Returns when a new answer may start. Ask for its `fingerprint` before any other wait."""
        await self.gate.until(lambda: not self.holds_back(adapter))

    def fingerprint(self, adapter: str) -> str:
        """What a new answer would run on. `adapter` is empty for the base model."""
        return self._fingerprints.for_answer(adapter)

    def open(
        self, request: Open, prefix: bytes, steps: Steps, usage: Usage, fingerprint: str
    ) -> list[int]:
        """Starts a prompt's `n` answers, and returns their sequences' ids.

        A request of several prompts gives each the same `fingerprint`, in case of an upgrade.
        """
        length = len(request.prompt_token_ids) + request.sampling.max_tokens

        def can_take(link: VerifierLink) -> bool:
            return (
                link.fingerprints.get(request.adapter) == fingerprint
                and link.peer_hello.max_model_len >= length
            )

        decoder = self.decoders.choose(prefix, can_take)
        if decoder is None:
            raise no_verifier()
        sequences = []
        for choice in range(request.sampling.n):
            opening = opening_with(request, Open(sequence_id=next(self._ids), choice=choice))
            opening.model_fingerprint = decoder.peer_hello.model_fingerprint
            opening.adapter_fingerprint = decoder.peer_hello.adapters.get(request.adapter, "")
            opening.no_drafter = not self.drafters  # one that is down may have drafts later
            if not self._options.enable_prefix_caching:
                opening.cache_nonce = secrets.token_bytes(16)
            sequence = Sequence(opening, prefix, steps, usage)
            if choice:  # only the first answer scores the prompt
                sequence.scored = len(request.prompt_token_ids) - 1
            self._sequences[sequence.id] = sequence
            self.gate.enter(fingerprint)
            sequences.append(sequence)
        self._placement.start(sequences, decoder)
        sampling = request.sampling
        if (sampling.draft_tokens or not sampling.HasField("draft_tokens")) and (
            drafter := self.drafters.choose(prefix)
        ):
            for sequence in sequences:
                drafter.open(sequence)
        return [sequence.id for sequence in sequences]

    def close(self, sequence_id: int) -> None:
        """Ends a sequence, finished or not, on all its workers. Every exit goes through here."""
        if sequence := self._sequences.pop(sequence_id, None):
            self._placement.remove(sequence)
            self.gate.leave(answering_fingerprint(sequence.request))
            for drafter in self.drafters.links.values():
                drafter.close(sequence)

    def give_up(self, reason: str) -> None:
        for sequence in list(self._sequences.values()):
            self._fail(sequence, Unavailable(reason))

    def tick(self, seconds: float) -> None:
        self.ticked = time.monotonic()
        for link in [link for group in self.groups.values() for link in group.links.values()]:
            link.tick(seconds, self._options.heartbeat_timeout)
        self._fingerprints.tick(seconds, self._options.failover_timeout)
        self._placement.tick(seconds, self._options.failover_timeout)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.tick(_TICK_SECONDS)

    def _on_step(self, link: VerifierLink, step: VerifyResponse) -> None:
        timeout_ns = step.draft_timeout_ns if step.HasField("draft_timeout_ns") else None
        stage_ns = {stage.name: ns for stage, ns in step.timings.ListFields()}
        link.rounds.stepped(step)
        for update in step.updates:
            sequence = self._sequences.get(update.sequence_id)
            if sequence is None or self._placement.verifier_of(sequence) is not link:
                continue
            if update.retryable and self._placement.refused_prefill(sequence):
                continue
            if update.HasField("admission"):
                self._placement.admitted(sequence, update.admission)
            if not sequence.generated:
                sequence.scored += len(update.prompt_logprobs)
            sequence.generated += update.token_ids[:]
            if update.budget.tokens:  # before waking the client's task: the verifier is waiting
                link.rounds.asked()
                self._ask_drafter(sequence, update, timeout_ns)
            sequence.steps.put((sequence.id, update, stage_ns))
            if update.finish_reason or update.refusal:
                self.close(sequence.id)
            elif update.trial_begun:
                self._placement.trial_begun(sequence, link)
            elif update.declined:
                self._placement.declined(sequence)
            elif update.HasField("lease"):
                self._placement.handed_off(sequence, update.lease, update.head_draft)

    def _ask_drafter(self, sequence: Sequence, update: Update, timeout_ns: int | None) -> None:
        drafter = next(
            (d for d in self.drafters.links.values() if sequence.id in d.sequences), None
        )
        if drafter is None and (drafter := self.drafters.choose(sequence.prefix)):
            drafter.open(sequence)
        if drafter:
            drafter.ask(sequence, update.budget, timeout_ns)
        else:  # the verifier need not wait for one
            self._on_draft(sequence, Draft(length=sequence.length), 0)

    def _on_draft(self, sequence: Sequence, draft: Draft, draft_ns: int) -> None:
        if link := self._placement.verifier_of(sequence):
            link.rounds.drafted(draft_ns)
            draft.sequence_id = sequence.id
            link.send_draft(draft)

    def _on_lost(self, link: VerifierLink, crashed: bool) -> None:
        if crashed and link.address in self.decoders.listed():  # else it was taken out of service
            self._fingerprints.crashed(link)
        self._placement.lost(link)

    def _on_new_weights(self, link: VerifierLink, before: dict[str, str]) -> None:
        self._fingerprints.changed(link, before)

    def _on_change(self) -> None:
        self.changes.update()
        self._fingerprints.update()
        self._placement.assign_decoders()
        self.changed.set()

    def _fail(self, sequence: Sequence, error: RequestError) -> None:
        self.close(sequence.id)
        sequence.steps.put(error)
