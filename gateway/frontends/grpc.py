"""The gRPC frontend, with health and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftmesh.runtime.rpc import SERVER_OPTIONS
from draftmesh.runtime.rpc.health import LIVENESS
from draftmesh.runtime.rpc.network import add_port
from draftmesh.v1 import gateway_pb2 as pb
from gateway.admission import AdmissionControl
from gateway.errors import ClientGone, InvalidRequest, RequestError, Unauthenticated
from gateway.generator import Generator
from gateway.preparers import Task
from gateway.request.job import Jobs
from gateway.telemetry import CHAT, COMPLETION, TOKENIZE, Call, request_id
from gateway.uploads import Charge

Request = TypeVar("Request", bound=Message)
Result = TypeVar("Result")
_GATEWAY = pb.DESCRIPTOR.services_by_name["GatewayService"]
_SERVICE = _GATEWAY.full_name
_Status = health_pb2.HealthCheckResponse
_MAX_REQUEST_BYTES = 16 << 20
_REQUEST_LIMIT = {"grpc.max_receive_message_length": _MAX_REQUEST_BYTES}
_SLOW_SECONDS = 2
_MAX_DETAILS = 600  # characters; clients drop a status whose metadata is too long


async def _abort(context: Any, error: RequestError) -> None:
    hint = [("grpc-retry-pushback-ms", f"{error.retry_seconds}000")] if error.retry_seconds else []
    await context.abort(
        error.code, str(error)[:_MAX_DETAILS], (*context.trailing_metadata(), *hint)
    )


def _parse(kind: type[Request], data: bytes) -> Request:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(str(error)) from None


def _generate_request(data: bytes) -> tuple[list[pb.GenerateRequest], str]:
    request = _parse(pb.GenerateRequest, data)
    return [request], CHAT if request.messages else COMPLETION


def _tokenize(jobs: Jobs, data: bytes) -> pb.TokenizeResponse:
    return pb.TokenizeResponse(token_ids=jobs.tokenize(_parse(pb.TokenizeRequest, data)))


def _detokenize(jobs: Jobs, data: bytes) -> pb.DetokenizeResponse:
    return pb.DetokenizeResponse(text=jobs.detokenize(_parse(pb.DetokenizeRequest, data).token_ids))


async def _read(context: Any, charge: Charge) -> bytes:
    """gRPC does not tell how much of a message has come, so a slow one counts as the largest."""
    slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, charge, _MAX_REQUEST_BYTES)
    try:
        data = await context.read()
    finally:
        slow.cancel()
    if not isinstance(data, bytes):
        raise InvalidRequest("the call ended without a request")
    charge(len(data))
    return data


class _Methods:
    def __init__(self, generator: Generator, admission: AdmissionControl) -> None:
        self._generator = generator
        self._admission = admission

    async def Generate(self, context: Any) -> None:
        with self._call(COMPLETION, context) as call:
            async with self._admission.receiving(call, partial(_read, context)) as data:
                jobs, operation = await self._generator.prepare(_generate_request, data, call)
            del data
            call.set_operation(operation)
            async with self._generator.answering(jobs, call) as responses:
                try:
                    async with self._admission.waiting_for_client() as timed:
                        # Writing, not yielding, lets a cancelled call stop its work at once.
                        async for response in responses:
                            await timed(context.write(response))
                except grpc.aio.InternalError:  # before the cancel has reached us
                    raise ClientGone("the client went away") from None

    async def Tokenize(self, context: Any) -> pb.TokenizeResponse:
        return await self._run(_tokenize, context)

    async def Detokenize(self, context: Any) -> pb.DetokenizeResponse:
        return await self._run(_detokenize, context)

    async def GetModelInfo(self, context: Any) -> pb.GetModelInfoResponse:
        return self._generator.model_info()

    async def _run(self, task: Task[Jobs, Result], context: Any) -> Result:
        with self._call(TOKENIZE, context) as call:
            async with self._admission.receiving(call, partial(_read, context)) as data:
                return await self._generator.preparers.run(task, data)

    def _call(self, operation: str, context: Any) -> AbstractContextManager[Call]:
        metadata = dict(context.invocation_metadata())
        context.set_trailing_metadata((("x-request-id", id_ := request_id(metadata)),))
        return self._admission.call(operation, metadata, id_)


def _handler(methods: _Methods, method: MethodDescriptor) -> Any:
    """Takes the one request as a stream of bytes, which is the same on the wire.

    So the method can bound the wait for it, and have it parsed outside the event loop.
    """
    work = getattr(methods, method.name)

    async def handle(requests: Any, context: Any) -> Any:
        try:
            return await work(context)
        except ClientGone:
            raise asyncio.CancelledError from None
        except RequestError as error:
            await _abort(context, error)

    serialize = getattr(pb, method.output_type.name).SerializeToString
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle, response_serializer=serialize)
    return grpc.stream_unary_rpc_method_handler(handle, response_serializer=serialize)


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before its request is read. Probes have no key, so health needs none."""

    def __init__(self, admission: AdmissionControl) -> None:
        self._admission = admission

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._admission.check_key(dict(handler_call_details.invocation_metadata))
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
