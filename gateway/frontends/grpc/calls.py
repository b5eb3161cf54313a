"""One gRPC call, for both protocols: reads its request, has it prepared, sends the answer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from draftmesh.client import KEEP_ALIVE
from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.admission import AdmissionControl
from gateway.errors import ClientGone, InvalidRequest, RequestError
from gateway.generator import Generator, Task, Translate, TranslatePooling
from gateway.model_table import ServedModel
from gateway.pooled import Pooled, pool
from gateway.request.job import Job
from gateway.responses import Responses
from gateway.telemetry import COMPLETION, TOKENIZE, Call, request_id
from gateway.uploads import Charge

Request = TypeVar("Request", bound=Message)
Result = TypeVar("Result")
MAX_REQUEST_BYTES = 16 << 20
_MAX_SMALL_BYTES = 256 << 10
_SLOW_SECONDS = 2
_MAX_DETAILS = 600  # characters; clients drop a status whose metadata is too long


async def abort(context: Any, error: RequestError) -> None:
    hint = [("grpc-retry-pushback-ms", f"{error.retry_seconds}000")] if error.retry_seconds else []
    await context.abort(
        error.code, str(error)[:_MAX_DETAILS], (*context.trailing_metadata(), *hint)
    )


def parse(kind: type[Request], data: bytes) -> Request:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(str(error)) from None


async def _read(context: Any, charge: Charge) -> bytes:
    """gRPC does not tell how much of a message has come, so a slow one counts as the largest."""
    slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, charge, MAX_REQUEST_BYTES)
    try:
        data = await context.read()
    finally:
        slow.cancel()
    if not isinstance(data, bytes):
        raise InvalidRequest("the call ended without a request")
    charge(len(data))
    return data


@dataclass(frozen=True)
class Calls:
    generator: Generator
    admission: AdmissionControl

    @asynccontextmanager
    async def prepared(
        self, translate: Translate[Result], context: Any
    ) -> AsyncIterator[tuple[ServedModel, list[Job], Result, Call]]:
        """Spans a call that generates."""
        with self._call(COMPLETION, context) as call:
            async with self.admission.receiving(call, partial(_read, context)) as data:
                model, jobs, kept = await self.generator.prepare(translate, data, call)
            del data
            yield model, jobs, kept, call

    async def pool(
        self, operation: str, translate: TranslatePooling[Result], context: Any
    ) -> tuple[Pooled, Result]:
        """Spans a call that embeds or reranks."""
        with self._call(operation, context) as call:
            async with self.admission.receiving(call, partial(_read, context)) as data:
                model, job, kept = await self.generator.prepare_pooling(translate, data, call)
            del data
            return await pool(model.relay, job, call), kept

    async def run(self, task: Task[Result], context: Any) -> Result:
        with self._call(TOKENIZE, context) as call:
            async with self.admission.receiving(call, partial(_read, context)) as data:
                return await self.generator.run(task, data, call)

    async def read_small(self, kind: type[Request], context: Any) -> Request:
        """For a call that must get through when the queue is full."""
        data = await self.admission.transfer(self.tenant(context), partial(_read, context))
        if len(data) > _MAX_SMALL_BYTES:
            raise InvalidRequest(f"the request must be at most {_MAX_SMALL_BYTES >> 10} KiB")
        return parse(kind, data)

    async def stream(
        self,
        responses: Responses,
        translate: Callable[[GenerateResponse], Sequence[Message]],
        kind: type[Message],
        context: Any,
    ) -> None:
        """Writing, not yielding, lets a cancelled call stop its work at once.

        The server pings every connection. Proxies time a stream by its messages, but a program
        that does not expect an empty one would take it for an answer's first, so it must ask.
        """
        keep_alive = kind if KEEP_ALIVE in dict(context.invocation_metadata()) else None
        metadata = [("system-fingerprint", responses.fingerprint)]
        seconds, has_long_start = self.admission.client_seconds, responses.scores_prompt
        try:
            await self.admission.wait_for_client(context.send_initial_metadata(metadata))
            await responses.stream(translate, keep_alive, context.write, seconds, has_long_start)
        except grpc.aio.InternalError:  # before the cancel has reached us
            raise ClientGone("the client went away") from None

    async def send(self, messages: Iterable[Message], context: Any) -> None:
        for message in messages:
            await self.admission.wait_for_client(context.write(message))

    def tenant(self, context: Any) -> str:
        return self.admission.tenants.identify(dict(context.invocation_metadata()))

    def _call(self, operation: str, context: Any) -> AbstractContextManager[Call]:
        metadata = dict(context.invocation_metadata())
        context.set_trailing_metadata((("x-request-id", id_ := request_id(metadata)),))
        return self.admission.call(operation, metadata, id_)


def _handler(work: Callable[[Any], Any], method: MethodDescriptor) -> Any:
    """Takes the one request as a stream of bytes, which is the same on the wire.

    So the method can bound the wait for it, and have it parsed outside the event loop.
    """

    async def handle(requests: Any, context: Any) -> Any:
        try:
            return await work(context)
        except (ClientGone, grpc.aio.InternalError):
            raise asyncio.CancelledError from None
        except RequestError as error:
            await abort(context, error)

    serialize = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle, response_serializer=serialize)
    return grpc.stream_unary_rpc_method_handler(handle, response_serializer=serialize)


def handlers(service: ServiceDescriptor, methods: object) -> grpc.GenericRpcHandler:
    """A method that `methods` lacks is UNIMPLEMENTED."""
    served = (each for each in service.methods if hasattr(methods, each.name))
    return grpc.method_handlers_generic_handler(
        service.full_name,
        {each.name: _handler(getattr(methods, each.name), each) for each in served},
    )
