import asyncio
import contextlib
import gc
import signal
import sys
import time

import grpc
import uvloop

from draftmesh.config.options import GatewayOptions
from draftmesh.runtime import host, process
from draftmesh.runtime.telemetry import admin, metrics
from draftmesh.runtime.transport import join_address
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.tls import front_identity
from gateway import readiness
from gateway.admission import AdmissionControl
from gateway.frontends import admin as admin_routes
from gateway.frontends import dashboard, http
from gateway.frontends import grpc as grpc_frontend
from gateway.frontends.anthropic import routes as anthropic
from gateway.frontends.exchange import Frontend
from gateway.frontends.open_responses import routes as open_responses
from gateway.frontends.openai import pooling
from gateway.frontends.openai import routes as openai
from gateway.generator import Generator
from gateway.model_table import ModelTable, ServedModel
from gateway.routing.load_metrics import watch_load
from gateway.routing.peers import Peers
from gateway.routing.replica_metrics import watch_replicas

_HUNG_SECONDS = 30
_LAST_BYTES_SECONDS = 1  # for the errors that end a drain to go out
_GIL_SECONDS = 0.001  # how long the event loop waits for a thread that writes a long reply


def run(options: GatewayOptions) -> None:
    identity = front_identity(options.ssl_certfile, options.ssl_keyfile)
    host.allow_many_files()
    peers = Peers()
    table = ModelTable([ServedModel(each, peers) for each in options.models])
    admission = AdmissionControl(options, table)
    generator = Generator(table, admission)
    host.return_freed_memory()  # what loading needed
    gc.freeze()  # a full collection would walk all that has been loaded, while the streams wait
    uvloop.run(_serve(options, identity, generator, admission, peers))


async def _serve(
    options: GatewayOptions,
    identity: tuple[bytes, bytes] | None,
    generator: Generator,
    admission: AdmissionControl,
    peers: Peers,
) -> None:
    table = generator.table
    terminated, health = _catch_signals(), grpc_frontend.Health()
    sys.setswitchinterval(_GIL_SECONDS)
    await health.set({model.name: False for model in table})
    metrics.watch("draftmesh_open_requests", "Admitted.", [], lambda: {(): admission.open_requests})
    for watch in (watch_replicas, watch_load):
        watch({model.name: model.relay for model in table})
    async with contextlib.AsyncExitStack() as stack:
        services = grpc_frontend.make_services(generator, admission, health)
        address = join_address(options.host, options.port)
        parts = services, admission.tenants, health
        rpc = await stack.enter_async_context(grpc_frontend.serving(address, identity, *parts))
        if options.run_dir:  # `serve` asks here, also during a drain
            private = f"unix:{options.run_dir}/gateway"
            await stack.enter_async_context(grpc_frontend.serving(private, None, *parts))
        frontend = Frontend(generator, admission, options.strict_fields)
        paths = [
            *openai.make_routes(frontend),
            *pooling.make_routes(frontend),
            *open_responses.make_routes(frontend, options.responses_store_bytes, peers),
            *anthropic.make_routes(frontend),
            *admin_routes.make_routes(table, options.admin_key),
            *dashboard.make_routes(options.run_dir, table),
        ]
        web = http.Server(options, paths, admission.tenants, lambda: health.serving)
        generator.http_port = web.listener.getsockname()[1]
        probed = Health(
            lambda: time.monotonic() < table.default.relay.ticked + _HUNG_SECONDS,
            lambda: health.serving,
        )
        stack.enter_context(admin.serving(options.admin_address, probed))
        relays = [model.relay.run() for model in table]
        await asyncio.gather(*relays, _keep_open(options, table, health, rpc, web, terminated))


def _catch_signals() -> asyncio.Event:
    """The first SIGTERM sets the event. Any other signal ends the process at once.

    The gateway has nothing to clean up, and a signal would cut short the unwinding of its loop.
    """
    loop, terminated = asyncio.get_running_loop(), asyncio.Event()

    def handle(number: int) -> None:
        if number != signal.SIGTERM or terminated.is_set():
            process.finish(0)
        terminated.set()

    for number in process.ending_signals():
        loop.add_signal_handler(number, handle, number)
    return terminated


async def _keep_open(
    options: GatewayOptions,
    table: ModelTable,
    health: grpc_frontend.Health,
    rpc: grpc.aio.Server,
    web: http.Server,
    terminated: asyncio.Event,
) -> None:
    """Until SIGTERM. Then clients are sent elsewhere, and running answers have time to finish."""
    reporting = asyncio.create_task(readiness.report(table, health))
    web_stopped = asyncio.create_task(web.serve([web.listener]))
    await next(asyncio.as_completed([terminated.wait(), reporting]))  # which can only fail
    reporting.cancel()
    await health.set(dict.fromkeys(health.models, False))
    web.should_exit = True
    limit = options.drain_timeout + _LAST_BYTES_SECONDS
    loop, reason = asyncio.get_running_loop(), "the gateway is stopping; try again"
    for model in table:
        model.relay.gate.resume()  # no call can come to end a pause
        loop.call_later(options.drain_timeout, model.relay.give_up, reason)
    await asyncio.wait([web_stopped, asyncio.create_task(rpc.stop(limit))], timeout=limit)
    process.finish(0)
