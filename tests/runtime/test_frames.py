"""Both ends of a stream in frames, over a real socket."""

import asyncio
import errno
import socket
import tempfile
from contextlib import contextmanager

import pytest

from draftmesh.runtime.transport import frames
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.runtime.transport.interface import PROPOSE, Caller, Worker
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse

GREETING = ProposeResponse(hello=Hello(protocol_version=7))


@pytest.fixture
def worker():
    inbox = Inbox()
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/worker"
        with frames.accepting(address, Worker(PROPOSE, GREETING.hello, inbox, None)):
            yield inbox, address
            for _ in range(20):  # so that it sees the hang-up
                inbox.receive(0)


@contextmanager
def connected(inbox, address):
    """The gateway's socket, and the worker's stream."""
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(frames.socket_path(address))
        peer.sendall(frames.pack(ProposeRequest()))
        yield peer, received(inbox)[0][0]


def received(inbox):
    return next(filter(None, (inbox.receive(1) for _ in range(60))))


def numbered(number, size):
    response = ProposeResponse(draft_ns=number)
    response.drafts.add(sources=["x" * size])
    return response


def test_messages_may_be_cut_anywhere():
    messages = [numbered(1, 300), ProposeResponse(), numbered(2, 0)]
    data = b"".join(map(frames.pack, messages))
    for size in (1, 3, 7, 999):
        unpacker = frames.Unpacker(ProposeResponse.FromString)
        pieces = [data[start : start + size] for start in range(0, len(data), size)]
        assert [message for piece in pieces for message in unpacker.feed(piece)] == messages


def test_a_gateway_that_does_not_read_blocks_no_step_and_later_gets_all_in_order(worker):
    sent = [numbered(number, size) for number, size in enumerate([5, 10**6, 0, 300_000, 9] * 3)]
    with connected(*worker) as (peer, stream), peer.makefile("rb") as reader:
        for response in sent:
            stream.send(response)
        stream.end()
        assert frames.Unpacker(ProposeResponse.FromString).feed(reader.read()) == [GREETING, *sent]


def test_a_gateway_that_never_reads_loses_its_stream(worker):
    with connected(*worker) as (_, stream):
        for number in range(5000):
            stream.send(numbered(number, 1000))
        assert received(worker[0]) == [(stream, None)]


@pytest.mark.parametrize("last", [b"", b"\x09\x00", b"\x02\x00\x00\x00\xff\xff"])
def test_a_hang_up_or_a_damaged_message_ends_the_stream(worker, last):
    with connected(*worker) as (peer, stream):
        peer.sendall(last)
    assert received(worker[0]) == [(stream, None)]
    stream.send(GREETING)  # as a step that was under way would
    with connected(*worker) as (_, another):
        assert another is not stream


def test_the_gateway_builds_a_request_only_when_the_socket_can_take_it(worker):
    inbox, address = worker
    built, responses = [], []

    def next_request():
        built.append(ProposeRequest(closes=range(200_000)))
        return built[-1]

    async def talk():
        caller = Caller(PROPOSE, Hello(), responses.append, next_request)
        stream = frames.FramedConnection(address, caller)
        running = asyncio.create_task(stream.run())
        while not responses:
            await asyncio.sleep(0.001)
        for _ in range(5):
            stream.write_soon()
            await asyncio.sleep(0)
        assert len(built) == 1
        for _ in range(2):
            [(_, request)] = await asyncio.to_thread(received, inbox)
            assert request == built[0]
        stream.hang_up()
        await running

    asyncio.run(talk())
    assert responses == [GREETING]


def test_a_worker_that_ran_out_of_files_takes_a_gateway_later(monkeypatch, request, caplog):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 3

    def failing(server):
        if errors:
            raise errors.pop()
        return accept(server)

    monkeypatch.setattr(socket.socket, "accept", failing)
    monkeypatch.setattr(frames, "_ACCEPT_RETRY_SECONDS", 0)
    with connected(*request.getfixturevalue("worker")) as (peer, _):
        assert peer.recv(999) == frames.pack(GREETING)
    assert not errors and "Too many open files" in caplog.text
