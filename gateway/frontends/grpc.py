"""The gRPC frontend, with health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftmesh.runtime.rpc import SERVER_OPTIONS
from draftmesh.runtime.rpc.health import LIVENESS
from draftmesh.runtime.rpc.network import add_port
from draftmesh.v1 import gateway_pb2 as pb
from gateway.admission import AdmissionControl
from gateway.errors import ClientGone, InvalidRequest, RequestError, Unauthenticated
from gateway.generator import Generator
from gateway.telemetry import CHAT, COMPLETION, TOKENIZE, Call

_GATEWAY = pb.DESCRIPTOR.services_by_name["GatewayService"]
_SERVICE = _GATEWAY.full_name
_Status = health_pb2.HealthCheckResponse
_REQUEST_LIMIT = {"grpc.max_receive_message_length": 16 << 20}  # it is parsed on the event loop
_MAX_DETAILS = 600  # characters; clients drop a status whose metadata is too long


async def _abort(context: Any, error: RequestError) -> None:
    hint = [("grpc-retry-pushback-ms", f"{error.retry_seconds}000")] if error.retry_seconds else []
    await context.abort(
        error.code, str(error)[:_MAX_DETAILS], (*context.trailing_metadata(), *hint)
    )


class _Methods:
    def __init__(self, generator: Generator, admission: AdmissionControl) -> None:
        self._generator = generator
        self._admission = admission

    # Writing, not yielding, lets a cancelled call stop its work at once.
    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        with self._admit(CHAT if request.messages else COMPLETION, context) as call:
            jobs = await self._generator.prepare([request], call)
            with self._generator.answering(jobs, call) as responses:
                try:
                    async with self._admission.waiting_for_client() as timed:
                        async for response in responses:
                            await timed(context.write(response))
                except grpc.aio.InternalError:  # before the cancel has reached us
                    raise ClientGone("the client went away") from None

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        with self._admit(TOKENIZE, context):
            return pb.TokenizeResponse(token_ids=await self._generator.tokenize(request))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        with self._admit(TOKENIZE, context):
            return pb.DetokenizeResponse(text=await self._generator.detokenize(request.token_ids))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        return self._generator.model_info()

    @contextmanager
    def _admit(self, operation: str, context: Any) -> Iterator[Call]:
        with self._admission.admit(operation, dict(context.invocation_metadata())) as call:
            context.set_trailing_metadata((("x-request-id", call.id),))
            yield call


def _handler(methods: _Methods, method: MethodDescriptor) -> Any:
    """Parses the request itself: gRPC would answer UNKNOWN to a bad one, and log a traceback."""
    work, kind = getattr(methods, method.name), getattr(pb, method.input_type.name)

    async def handle(data: bytes, context: Any) -> Any:
        try:
            return await work(kind.FromString(data), context)
        except DecodeError as error:
            await _abort(context, InvalidRequest(str(error)))
        except ClientGone:
            raise asyncio.CancelledError from None
        except RequestError as error:
            await _abort(context, error)

    serialize = getattr(pb, method.output_type.name).SerializeToString
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle, response_serializer=serialize)
    return grpc.unary_unary_rpc_method_handler(handle, response_serializer=serialize)


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before its request is read. Probes have no key, so health needs none."""

    def __init__(self, admission: AdmissionControl) -> None:
        self._admission = admission

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
                metadata = dict(handler_call_details.invocation_metadata)
                self._admission.check_key(metadata.get("authorization", ""))
        except Unauthenticated as error:

            async def refuse(requests: Any, context: Any, error: RequestError = error) -> Any:
                await _abort(context, error)

            return grpc.stream_unary_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class Health:
    """Whether a request would be served, as both frontends report it."""

    def __init__(self) -> None:
        self.serving = False
        self.servicer = health.aio.HealthServicer()

    async def set(self, serving: bool) -> None:
        self.serving = serving
        await self.servicer.set(LIVENESS, _Status.SERVING)
        for service in ("", _SERVICE):
            await self.servicer.set(service, _Status.SERVING if serving else _Status.NOT_SERVING)


@asynccontextmanager
async def serving(
    address: str,
    identity: tuple[bytes, bytes] | None,
    generator: Generator,
    admission: AdmissionControl,
    status: Health,
) -> AsyncIterator[grpc.aio.Server]:
    checks = [_KeyCheck(admission)] if admission.needs_key else []
    server = grpc.aio.server(
        options=list((dict(SERVER_OPTIONS) | _REQUEST_LIMIT).items()), interceptors=checks
    )
    methods = _Methods(generator, admission)
    handlers = {each.name: _handler(methods, each) for each in _GATEWAY.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(status.servicer, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    add_port(server, address, identity and grpc.ssl_server_credentials([identity]))
    await server.start()
    try:
        yield server
    finally:
        await server.stop(grace=None)
