"""Which weights a gateway serves, when its verifiers differ."""

import logging
from collections import Counter
from dataclasses import dataclass

from gateway.errors import no_verifier
from gateway.routing.replicas import Replicas
from gateway.routing.verifier_link import BASE, VerifierLink

log = logging.getLogger(__name__)


@dataclass
class _Crash:
    fingerprints: dict[str, str]
    waited: float = 0  # seconds


class Fingerprints:
    """New answers of the model, and of each adapter, run on one fingerprint at a time.

    It changes only once its last verifier is gone. One that drained is gone at once. One that
    crashed is waited for, until the timeout or until its address has other weights. A change that
    was asked for moves it as soon as one verifier has made it.
    """

    def __init__(
        self, decoders: Replicas[VerifierLink], prefills: Replicas[VerifierLink], fixed_model: bool
    ) -> None:
        self.verifiers: list[VerifierLink] = []  # the ready decoders that have the served model
        self.available: dict[str, str] = {}  # the served fingerprints that those have, by adapter
        self.excluded: dict[object, list[str]] = {}
        self._decoders = decoders
        self._prefills = prefills
        self._fixed_model = fixed_model
        self._served: dict[str, str] = {}  # by adapter name
        self._has_answered = False
        self._crashes: dict[str, _Crash] = {}  # by address

    def has_model(self, link: VerifierLink) -> bool:
        return link.peer_hello.model_fingerprint == self._served.get(BASE)

    def for_answer(self, adapter: str) -> str:
        if (fingerprint := self.available.get(adapter)) is None:
            raise no_verifier()
        self._has_answered = True
        return fingerprint

    def crashed(self, link: VerifierLink) -> None:
        self._crashes[link.address] = _Crash(link.fingerprints)

    def changed(self, link: VerifierLink, before: dict[str, str]) -> None:
        """A verifier has switched to other weights or adapters, from those of `before`."""
        if link.address not in self._decoders.links:
            return
        up = [each for each in self._decoders.links.values() if each.up]
        for name, served in list(self._served.items()):
            if before.get(name) == served or all(v.fingerprints.get(name) != served for v in up):
                del self._served[name]
                if name in link.fingerprints:
                    self._served[name] = link.fingerprints[name]

    def tick(self, seconds: float, timeout: float) -> None:
        for address, crash in list(self._crashes.items()):
            crash.waited += seconds
            if crash.waited > timeout:
                del self._crashes[address]
        self.update()

    def update(self) -> None:
        """Call when a replica comes or goes."""
        ready = self._decoders.ready()
        for address, crash in list(self._crashes.items()):
            if any(v.address == address or v.fingerprints == crash.fingerprints for v in ready):
                del self._crashes[address]
        if not (self._has_answered or self._decoders.in_service):
            self._served = {}  # so that gateways agree, whichever replica each reaches first
        self._choose(BASE, ready)
        self.verifiers = verifiers = list(filter(self.has_model, ready))
        for adapter in {name for link in verifiers for name in link.peer_hello.adapters}:
            self._choose(adapter, verifiers)
        offered = (named for link in verifiers for named in link.fingerprints.items())
        self.available = dict(sorted(self._served.items() & offered))
        if not self._amid_change():
            self._report(ready + self._prefills.ready())

    def _amid_change(self) -> bool:
        links = (*self._decoders.links.values(), *self._prefills.links.values())
        return any(link.coming for link in links)

    def _choose(self, name: str, links: list[VerifierLink]) -> None:
        offers = Counter(link.fingerprints[name] for link in links if name in link.fingerprints)
        served = self._served.get(name)
        if not offers or served in offers:
            return
        [(commonest, _)] = offers.most_common(1)
        if served is not None:
            awaited = [crash.fingerprints.get(name) for crash in self._crashes.values()]
            if served in awaited or self._amid_change() or (name == BASE and self._fixed_model):
                return
            log.warning("%s moves from fingerprint %s to %s", _title(name), served, commonest)
        self._served[name] = commonest

    def _report(self, links: list[VerifierLink]) -> None:
        excluded: dict[object, list[str]] = {}
        for link in links:
            offered = link.fingerprints
            names = [
                name for name in offered if self._served.get(name) not in (None, offered[name])
            ]
            if names:
                excluded[link] = [BASE] if BASE in names else names
            for name in set(excluded.get(link, ())) - set(self.excluded.get(link, ())):
                log.warning(
                    "not using the verifier at %s for %s: it has fingerprint %s, and this gateway "
                    "serves %s; unless this is an upgrade, give all verifiers the same files, "
                    "number formats and --exact",
                    link.address,
                    _title(name),
                    offered[name],
                    self._served[name],
                )
        for link in self._unpaired_prefills().difference(excluded):
            excluded[link] = [BASE]
            if link not in self.excluded:
                log.warning(
                    "not using the prefill node at %s: no decoding verifier can read its blocks; "
                    "give both sides the same head, ranks and --block-size",
                    link.address,
                )
        self.excluded = excluded

    def _unpaired_prefills(self) -> set[VerifierLink]:
        decoders = self.verifiers
        prefills = self._prefills.ready() if decoders else []
        return {link for link in prefills if not any(map(link.shares_blocks_with, decoders))}


def _title(name: str) -> str:
    return f"the adapter {name!r}" if name else "the model"
