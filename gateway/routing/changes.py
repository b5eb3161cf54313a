"""A gateway's side of a change of weights or adapters. verifier.proto has the protocol.

Every gateway follows a change, whichever one was asked. It remembers the newest set of weights that
any verifier reports, and brings those that restart or join up to it.
"""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from draftmesh.v1.common_pb2 import Source, WeightSet
from draftmesh.v1.verifier_pb2 import ChangeStep
from gateway.errors import InvalidRequest, NotFound, RequestError, Unavailable, no_verifier
from gateway.routing.gate import Gate
from gateway.routing.replicas import Replicas
from gateway.routing.verifier_link import VerifierLink

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10  # after a verifier could not catch up


class Changes:
    def __init__(
        self,
        decoders: Replicas[VerifierLink],
        prefills: Replicas[VerifierLink],
        gate: Gate,
        record: Path | None,
    ) -> None:
        """`record` keeps the newest set, in case the gateway and its verifiers restart together."""
        self._decoders, self._prefills, self._gate, self._record = decoders, prefills, gate, record
        self._newest: dict[str, WeightSet] = {}  # by origin
        self._busy: set[VerifierLink] = set()  # amid a change that this gateway leads
        self._resting: set[VerifierLink] = set()  # could not catch up just now
        if record and record.exists():
            kept = WeightSet.FromString(record.read_bytes())
            self._newest[kept.origin] = kept

    def adapter_names(self, link: VerifierLink) -> set[str]:
        """Those that a verifier has, or will have once it has caught up."""
        wanted, had = self._wanted(link).adapters, link.peer_hello.weights.adapters
        of_flags = link.peer_hello.adapters.keys() - had.keys() - wanted.keys()
        return of_flags | {name for name, source in wanted.items() if source.path}

    def update(self) -> None:
        """Call when a verifier comes, goes or reports."""
        links = self._links()
        for link in links:
            weights = link.peer_hello.weights
            if weights.version > self._newest.get(weights.origin, WeightSet()).version:
                self._remember(weights)
        for link in links:
            # One that lags while it serves is amid a change, and goes on until that is made.
            link.outdated = self._lags(link) and not link.ready
        self._gate.replacing = {each for link in links for each in link.dropping}
        self._gate.notify()

    async def set_weights(self, path: str) -> None:
        await self._apply(lambda weights: weights.model, path)

    async def set_adapter(self, name: str, path: str) -> None:
        """An empty path unloads it."""
        await self._apply(lambda weights: weights.adapters[name], path)

    async def run(self) -> None:
        await asyncio.gather(self._release(), self._catch_up())

    async def _apply(self, part: Callable[[WeightSet], Source], path: str) -> None:
        """On all verifiers, or on none."""
        await self._gate.until(lambda: not self._busy)
        links = [link for link in self._links() if not link.draining]
        decoders = [link for link in links if link.address in self._decoders.links]
        if not decoders:
            raise no_verifier()
        if not all(link.peer_hello.HasField("weights") for link in links):
            raise InvalidRequest("this model's verifiers take no new weights; restart them")
        version = 1 + max(self._wanted(link).version for link in links)
        sets = {link: WeightSet() for link in links}
        for link, weights in sets.items():
            weights.CopyFrom(self._wanted(link))
            weights.version = version
            part(weights).CopyFrom(Source(path=path, version=version))
        self._busy.update(links)
        await self._make(sets)
        if all(link.peer_hello.weights.version < version for link in decoders):
            raise _lost()

    async def _make(self, sets: dict[VerifierLink, WeightSet]) -> None:
        """Returns when each verifier has its set, or is lost. They must be marked as busy."""

        def is_done(link: VerifierLink) -> bool:
            return not link.staged or link.peer_hello.weights.version >= sets[link].version

        try:
            await self._stage(sets)
        except RequestError:
            for link, weights in sets.items():
                link.send_change(ChangeStep(discard=weights.version))
            raise
        else:
            for link, weights in sets.items():
                link.send_change(ChangeStep(commit=weights.version))
            await self._gate.until(lambda: all(map(is_done, sets)))
        finally:
            self._busy.difference_update(sets)
            self._gate.notify()

    async def _stage(self, sets: dict[VerifierLink, WeightSet]) -> None:
        for link, weights in sets.items():
            link.stage(weights)
        await self._gate.until(lambda: not any(link.staging for link in sets))
        results: dict[frozenset[tuple[str, str]], set[tuple[str, ...]]] = {}
        for link in sets:
            if (staged := link.staged) is None:
                raise _lost()
            if staged.retryable:
                raise Unavailable(f"{staged.refusal}; try again")
            if staged.refusal:
                kind = NotFound if staged.missing_adapter else InvalidRequest  # as in vLLM
                raise kind(f"nothing has changed: {staged.refusal}")
            after = (staged.hello.model_fingerprint, *sorted(staged.hello.adapters.values()))
            results.setdefault(frozenset(link.fingerprints.items()), set()).add(after)
        if any(len(each) > 1 for each in results.values()):
            raise InvalidRequest(
                "nothing has changed: the verifiers have read different weights from that path; "
                "give all the same files, and finish writing them first"
            )

    async def _release(self) -> None:
        """Tells each verifier when no answer needs what it is about to drop."""

        def free() -> list[VerifierLink]:
            waiting = (link for link in self._links() if link.coming and not link.released)
            return [link for link in waiting if self._gate.in_use.isdisjoint(link.dropping)]

        while True:
            await self._gate.until(free)
            for link in free():
                link.release()

    async def _catch_up(self) -> None:
        def lagging() -> set[VerifierLink]:
            idle = (link for link in self._links() if not (link.coming or link.draining))
            return set(filter(self._lags, idle)) - self._busy - self._resting

        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._gate.until(lagging)
                for link in lagging():
                    self._busy.add(link)
                    tasks.create_task(self._catch_up_one(link))

    async def _catch_up_one(self, link: VerifierLink) -> None:
        try:
            await self._make({link: self._wanted(link)})
        except RequestError as error:
            log.warning("the verifier at %s lacks the current weights: %s", link.address, error)
            self._resting.add(link)
            await asyncio.sleep(error.retry_seconds or _RETRY_SECONDS)
            self._resting.remove(link)
            self._gate.notify()

    def _links(self) -> list[VerifierLink]:
        groups = (self._decoders, self._prefills)
        return [link for group in groups for link in group.links.values() if link.up]

    def _wanted(self, link: VerifierLink) -> WeightSet:
        weights = link.peer_hello.weights
        return self._newest.get(weights.origin, weights)

    def _lags(self, link: VerifierLink) -> bool:
        return link.peer_hello.weights.version < self._wanted(link).version

    def _remember(self, weights: WeightSet) -> None:
        self._newest[weights.origin] = weights
        if self._record:
            try:
                partial = self._record.with_suffix(".new")
                partial.write_bytes(weights.SerializeToString())
                partial.replace(self._record)
            except OSError as error:  # the verifiers have it too
                log.warning("cannot record the change in %s: %s", self._record, error.strerror)


def _lost() -> Unavailable:
    return Unavailable("a verifier was lost during the change; try again")
