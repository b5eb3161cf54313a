"""When each model, and so the gateway, is reported as serving."""

import asyncio
import contextlib
from collections.abc import Callable

from gateway.frontends.grpc import Health
from gateway.model_table import ModelTable, ServedModel

# Requests need only one verifier, but the first ones should not miss a worker that is starting.
_GRACE_SECONDS = 10


async def report(table: ModelTable, health: Health) -> None:
    """Never returns. Raises DraftmeshError if a lone model's workers cannot work together."""
    await asyncio.gather(*(_report_model(model, health) for model in table))


async def _report_model(model: ServedModel, health: Health) -> None:
    relay = model.relay

    async def until(condition: Callable[[], object]) -> None:
        while not condition():
            await relay.changed.wait()
            relay.changed.clear()

    groups = relay.groups.values()
    await until(relay.decoders.ready)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await until(lambda: all(len(g.ready()) >= (len(g.links) or 1) for g in groups))
    relay.require_one_layout()
    for group in groups:
        group.in_service = True
    while True:
        await until(lambda: relay.ready != health.models[model.name])
        await health.set({model.name: relay.ready})
