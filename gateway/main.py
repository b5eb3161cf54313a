import asyncio
import contextlib
import gc
import signal
import sys
import time
from collections.abc import Callable

import grpc
import uvloop

from draftmesh.config.options import GatewayOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime import host, process
from draftmesh.runtime.telemetry import admin, metrics
from draftmesh.runtime.transport import PROTOCOL_VERSION, join_address
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.tls import front_identity
from draftmesh.v1.common_pb2 import Hello
from gateway.admission import AdmissionControl
from gateway.frontends import dashboard, http
from gateway.frontends import grpc as grpc_frontend
from gateway.frontends.anthropic import routes as anthropic
from gateway.frontends.exchange import Frontend
from gateway.frontends.open_responses import routes as open_responses
from gateway.frontends.openai import routes as openai
from gateway.generator import Generator
from gateway.request.chat import Chat
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from gateway.routing import Relay

# Requests need only one verifier, but the first ones should not miss a worker that is starting.
_GRACE_SECONDS = 10
_HUNG_SECONDS = 30
_LAST_BYTES_SECONDS = 1  # for the errors that end a drain to go out
_GIL_SECONDS = 0.001  # how long the event loop waits for a thread that writes a long reply


def run(options: GatewayOptions) -> None:
    identity = front_identity(options.ssl_certfile, options.ssl_keyfile)
    host.allow_many_files()
    checkpoint = Checkpoint(options.model, options.revision)
    vocabulary = Vocabulary(checkpoint)
    hello = Hello(
        protocol_version=PROTOCOL_VERSION, vocabulary_fingerprint=vocabulary.fingerprint()
    )
    relay = Relay(hello, options)
    admission = AdmissionControl(options, relay)
    templates = load_templates(checkpoint.files, vocabulary.named_tokens, options.chat_template)
    chat = templates and Chat(*templates, options.tool_call_parser, options.reasoning_parser)
    generator = Generator(
        (options.served_model_name or options.model, *options.served_model_alias),
        vocabulary,
        Prompts(vocabulary, chat, checkpoint.config.max_length, options.trust_control_tokens),
        SamplingRules(checkpoint.files, vocabulary, options.max_logprobs),
        relay,
        admission,
    )
    host.return_freed_memory()  # what loading needed
    gc.freeze()  # a full collection would walk all that has been loaded, while the streams wait
    source = templates and templates[0].source
    uvloop.run(_serve(options, identity, generator, admission, relay, source))


async def _serve(
    options: GatewayOptions,
    identity: tuple[bytes, bytes] | None,
    generator: Generator,
    admission: AdmissionControl,
    relay: Relay,
    chat_template: str | None,
) -> None:
    terminated, health = _catch_signals(), grpc_frontend.Health()
    sys.setswitchinterval(_GIL_SECONDS)
    await health.set(False)
    metrics.watch("draftmesh_open_requests", "Admitted.", [], lambda: {(): admission.open_requests})
    relay.watch_replicas()
    async with contextlib.AsyncExitStack() as stack:
        services = grpc_frontend.make_services(generator, admission, relay, health, chat_template)
        address = join_address(options.host, options.port)
        parts = services, admission.tenants, health
        rpc = await stack.enter_async_context(grpc_frontend.serving(address, identity, *parts))
        if options.run_dir:  # `serve` asks here, also during a drain
            private = f"unix:{options.run_dir}/gateway"
            await stack.enter_async_context(grpc_frontend.serving(private, None, *parts))
        frontend = Frontend(generator, admission, options.strict_fields)
        paths = [
            *openai.make_routes(frontend, chat_template),
            *open_responses.make_routes(frontend, options.responses_store_bytes),
            *anthropic.make_routes(frontend),
            *dashboard.make_routes(options.run_dir),
        ]
        web = http.Server(options, paths, admission.tenants, lambda: health.serving)
        generator.http_port = web.listener.getsockname()[1]
        probed = Health(
            lambda: time.monotonic() < relay.ticked + _HUNG_SECONDS, lambda: health.serving
        )
        stack.enter_context(admin.serving(options.admin_address, probed))
        await asyncio.gather(relay.run(), _keep_open(options, relay, health, rpc, web, terminated))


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
    relay: Relay,
    health: grpc_frontend.Health,
    rpc: grpc.aio.Server,
    web: http.Server,
    terminated: asyncio.Event,
) -> None:
    """Until SIGTERM. Then clients are sent elsewhere, and running answers have time to finish."""
    reporting = asyncio.create_task(_report_health(relay, health))
    web_stopped = asyncio.create_task(web.serve([web.listener]))
    await next(asyncio.as_completed([terminated.wait(), reporting]))  # which can only fail
    reporting.cancel()
    await health.set(False)
    web.should_exit = True
    limit = options.drain_timeout + _LAST_BYTES_SECONDS
    asyncio.get_running_loop().call_later(options.drain_timeout, relay.give_up)
    await asyncio.wait([web_stopped, asyncio.create_task(rpc.stop(limit))], timeout=limit)
    process.finish(0)


async def _report_health(relay: Relay, health: grpc_frontend.Health) -> None:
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
        await until(lambda: relay.ready != health.serving)
        await health.set(not health.serving)
