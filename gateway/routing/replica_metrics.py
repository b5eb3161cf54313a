"""Counts the workers that a gateway uses, and those that it keeps out."""

from collections.abc import Callable, Mapping
from typing import Any

from draftmesh.runtime.telemetry import metrics
from gateway.routing import Relay
from gateway.routing.link import Link
from gateway.routing.verifier_link import BASE


def watch_replicas(relays: Mapping[str, Relay]) -> None:
    """`relays` is by the model's name."""

    def watch(name: str, help: str, counts: Callable[[Relay, Link[Any, Any]], bool]) -> None:
        def read() -> dict[tuple[str, ...], float]:
            return {
                (model, role): sum(counts(relay, link) for link in list(group.links.values()))
                for model, relay in relays.items()
                for role, group in relay.groups.items()
            }

        metrics.watch(name, help, ["model", "role"], read)

    watch(
        "draftmesh_ready_replicas",
        "Workers that this gateway can use.",
        lambda relay, link: link.ready and BASE not in relay.excluded.get(link, ()),
    )
    watch(
        "draftmesh_excluded_replicas",
        "Workers whose model, adapter or blocks have another fingerprint than those served.",
        lambda relay, link: link in relay.excluded,
    )
