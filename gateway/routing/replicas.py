"""Discovers the replicas of one kind of worker, and load-balances among them."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from xxhash import xxh3_64_intdigest

from draftmesh.config.options import dns_name
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.transport import join_address
from gateway.routing.link import Connect, Link

log = logging.getLogger(__name__)
Replica = TypeVar("Replica", bound=Link[Any, Any])

RESOLVE_SECONDS = 1.0
_INCOMPATIBLE_RETRY_SECONDS = 30


class Replicas(Generic[Replica]):
    """An address is one replica's, or `dns:NAME:PORT` for all that the name has at any time."""

    def __init__(self, addresses: Sequence[str], new_link: Callable[[str], Replica]) -> None:
        self.in_service = False  # once set, an incompatible replica is skipped, not fatal
        self.tolerant = False  # it is skipped at start-up too
        self._new_link = new_link
        self._found = {given: [] if dns_name(given) else [given] for given in addresses}
        self.links = {address: new_link(address) for address in self.listed()}

    def __bool__(self) -> bool:
        return bool(self._found)

    def listed(self) -> list[str]:
        """The addresses, in an order that is the same on every gateway."""
        return list(dict.fromkeys(each for found in self._found.values() for each in found))

    def ready(self) -> list[Replica]:
        return [link for address in self.listed() if (link := self.links[address]).ready]

    def choose(self, prefix: bytes, fits: Callable[[Replica], bool] = bool) -> Replica | None:
        """The less loaded of the prefix's two preferred replicas; another only if that is full.

        Rendezvous hashing ranks the replicas, so one that comes or goes moves few prefixes.
        """
        ranked = sorted(
            filter(fits, self.ready()),
            key=lambda link: xxh3_64_intdigest(prefix + link.address.encode()),
        )
        if not ranked:
            return None
        chosen = min(ranked[:2], key=lambda link: link.load)
        return next((link for link in ranked if not link.full), chosen) if chosen.full else chosen

    async def run(self, connect: Connect) -> None:
        """Raises DraftmeshError if a replica given by address fails the handshake at start-up."""
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                for given in self._found:
                    await self._resolve(given)
                for address in self.links.keys() - tasks.keys():
                    tasks[address] = asyncio.create_task(
                        self._keep_connected(self.links[address], connect)
                    )
                for address in self.links.keys() - self.listed():
                    if not self.links[address].sequences:  # a delisted replica drains first
                        tasks.pop(address).cancel()
                        self.links.pop(address).disconnected()
                await asyncio.sleep(RESOLVE_SECONDS)
                for task in filter(asyncio.Task.done, tasks.values()):
                    task.result()
        finally:
            for task in tasks.values():
                task.cancel()

    async def _resolve(self, given: str) -> None:
        if not (name := dns_name(given)):
            return
        try:
            entries = await asyncio.get_running_loop().getaddrinfo(*name, type=socket.SOCK_STREAM)
        except OSError as error:  # keep the known replicas through a DNS outage
            log.info("cannot resolve %s: %s", given, error)
            return
        # Prefer IPv4, so that a dual-stack replica does not count twice.
        entries = [entry for entry in entries if entry[0] == socket.AF_INET] or entries
        self._found[given] = sorted(join_address(str(entry[4][0]), name[1]) for entry in entries)
        for address in self._found[given] - self.links.keys():
            self.links[address] = self._new_link(address)

    async def _keep_connected(self, link: Replica, connect: Connect) -> None:
        while True:
            try:
                await link.run(connect)
            except DraftmeshError as error:
                if link.address in self._found and not (self.in_service or self.tolerant):
                    raise
                log.error("not using %s: %s", link.address, error)  # as during an upgrade
                await asyncio.sleep(_INCOMPATIBLE_RETRY_SECONDS)
