"""Both ends of a gateway's stream to a worker, over gRPC."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Generic

import grpc

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.transport import check_hello
from draftmesh.runtime.transport.inbox import Inbox, Request, Response, Stream
from draftmesh.runtime.transport.interface import Caller, Worker
from draftmesh.runtime.transport.network import Network

_NOT_STARTED = ("Connection refused", "No such file")


def add_worker(worker: Worker[Request, Response], server: grpc.Server) -> None:
    method = worker.method
    handler = grpc.stream_stream_rpc_method_handler(
        partial(_handle, worker), method.request.FromString, method.response.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(method.service, {method.name: handler})]
    )


def _handle(
    worker: Worker[Request, Response], requests: Iterator[Request], context: grpc.ServicerContext
) -> Iterator[Response]:
    first = next(requests, None)
    if first is None:
        return
    try:
        check_hello(worker.hello, first.hello, "gateway")
    except DraftmeshError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    stream = Stream(context.cancel, worker.heartbeat)
    worker.streams.add(stream)
    threading.Thread(target=_read, args=(requests, stream, worker.inbox), daemon=True).start()
    yield worker.method.response(hello=worker.hello)
    yield from stream.unsent()


def _read(
    requests: Iterator[Request], stream: Stream[Response], inbox: Inbox[Request, Response]
) -> None:
    with suppress(grpc.RpcError):  # the gateway is gone
        for request in requests:
            inbox.put(stream, request)
    stream.end()
    inbox.put(stream, None)


class GrpcConnection(Generic[Request, Response]):
    def __init__(self, network: Network, address: str, caller: Caller[Request, Response]) -> None:
        method = caller.method
        self._caller = caller
        self._has_news = asyncio.Event()
        self._channel = network.aio_channel(address)
        self._call = self._channel.stream_stream(
            f"/{method.service}/{method.name}",
            method.request.SerializeToString,
            method.response.FromString,
        )()
        self._reader = asyncio.create_task(self._read())

    async def run(self) -> str | None:
        writer = asyncio.create_task(self._write())
        try:
            done, _ = await asyncio.wait(
                [self._reader, writer], return_when=asyncio.FIRST_COMPLETED
            )
            if writer in done:
                writer.result()
                await asyncio.wait([self._reader])
            return None if self._reader.cancelled() else self._reader.result()
        finally:
            self._reader.cancel()
            writer.cancel()
            await self._channel.close()

    def write_soon(self) -> None:
        self._has_news.set()

    def hang_up(self) -> None:
        self._reader.cancel()

    async def _read(self) -> str | None:
        try:
            async for response in self._call:
                if response is None:  # how grpc.aio reports one that it cannot parse
                    break
                self._caller.received(response)
        except grpc.RpcError as error:
            problem = str(error.details())
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise DraftmeshError(f"the {self._caller.method.peer} refused: {problem}") from None
            if not any(cause in problem for cause in _NOT_STARTED):
                return problem
        return None

    async def _write(self) -> None:
        # The call has ended or been cancelled, and the reader sees why.
        with suppress(grpc.RpcError, asyncio.InvalidStateError, asyncio.CancelledError):
            await self._call.write(self._caller.method.request(hello=self._caller.hello))
            while True:
                await self._has_news.wait()
                self._has_news.clear()
                if (request := self._caller.next_request()) is not None:
                    await self._call.write(request)
