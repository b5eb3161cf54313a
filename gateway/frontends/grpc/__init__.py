"""The gRPC server: our protocol and vLLM's, with the key, health and reflection."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftmesh.runtime.transport import SERVER_OPTIONS
from draftmesh.runtime.transport.health import LIVENESS, of_model
from draftmesh.runtime.transport.network import add_port
from gateway.admission import AdmissionControl
from gateway.errors import RequestError, Unauthenticated
from gateway.frontends.grpc import native, vllm
from gateway.frontends.grpc.calls import MAX_REQUEST_BYTES, Calls, abort, handlers
from gateway.generator import Generator
from gateway.telemetry import OUTCOMES
from gateway.tenants import Tenants

_Status = health_pb2.HealthCheckResponse
_SERVICES = (native.SERVICE.full_name, vllm.SERVICE.full_name)
_KEYLESS = (f"/{health.SERVICE_NAME}/", f"/{vllm.SERVICE.full_name}/HealthCheck")
_REQUEST_LIMIT = {"grpc.max_receive_message_length": MAX_REQUEST_BYTES}


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before its request is read. Probes have no key, so health needs none."""

    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(_KEYLESS):
                self._tenants.identify(dict(handler_call_details.invocation_metadata))
        except Unauthenticated as error:
            OUTCOMES["unauthenticated"].inc()

            async def refuse(requests: Any, context: Any, error: RequestError = error) -> Any:
                await abort(context, error)

            return grpc.stream_unary_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class Health:
    """Whether a request would be served, as all frontends report it.

    The gateway serves while any model does, so that one's failure takes no other out of service.
    """

    def __init__(self) -> None:
        self.models: dict[str, bool] = {}  # whether each serves, by its name
        self.servicer = health.aio.HealthServicer()

    @property
    def serving(self) -> bool:
        return any(self.models.values())

    async def set(self, models: Mapping[str, bool]) -> None:
        self.models |= models
        services = {LIVENESS: True} | dict.fromkeys(("", *_SERVICES), self.serving)
        services |= {of_model(name): serving for name, serving in models.items()}
        for service, serving in services.items():
            await self.servicer.set(service, _Status.SERVING if serving else _Status.NOT_SERVING)


def make_services(
    generator: Generator, admission: AdmissionControl, status: Health
) -> list[grpc.GenericRpcHandler]:
    calls = Calls(generator, admission)
    as_vllm = vllm.Methods(calls, lambda: status.models[generator.table.default.name])
    return [handlers(native.SERVICE, native.Methods(calls)), handlers(vllm.SERVICE, as_vllm)]


@asynccontextmanager
async def serving(
    address: str,
    identity: tuple[bytes, bytes] | None,
    services: list[grpc.GenericRpcHandler],
    tenants: Tenants,
    status: Health,
) -> AsyncIterator[grpc.aio.Server]:
    checks = [_KeyCheck(tenants)] if tenants.need_keys else []
    server = grpc.aio.server(
        options=list((dict(SERVER_OPTIONS) | _REQUEST_LIMIT).items()), interceptors=checks
    )
    server.add_generic_rpc_handlers(services)
    health_pb2_grpc.add_HealthServicer_to_server(status.servicer, server)
    reflection.enable_server_reflection(
        [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    add_port(server, address, identity and grpc.ssl_server_credentials([identity]))
    await server.start()
    try:
        yield server
    finally:
        await server.stop(grace=None)
