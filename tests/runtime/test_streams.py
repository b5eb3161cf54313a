"""What every transport must do, over real sockets."""

import asyncio
import tempfile
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from draftmesh.runtime.transport import streams
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.runtime.transport.interface import VERIFY, Caller
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.verifier_pb2 import Heartbeat, VerifyResponse
from support.meshes import TRANSPORTS

HELLO = Hello(protocol_version=1)


@pytest.fixture(params=TRANSPORTS)
def options(request):
    with tempfile.TemporaryDirectory() as folder:
        run_dir = folder if request.param == "frames" else None
        yield SimpleNamespace(
            listen=f"unix:{folder}/worker", run_dir=run_dir, admin_address=None, mesh_tls_dir=None
        )


@contextmanager
def worker(options):
    """An idle verifier. Gives the event that drains it."""
    started, draining = threading.Event(), threading.Event()

    def heartbeat(stream):
        return VerifyResponse(heartbeat=Heartbeat(draining=draining.is_set()))

    def run():
        with streams.serving_streams(options, VERIFY, HELLO, Inbox(), Health(), heartbeat):
            started.set()
            draining.wait()

    (thread := threading.Thread(target=run)).start()
    try:
        assert started.wait(30)
        yield draining
    finally:
        draining.set()
        thread.join()


def talk(options, received, next_request=lambda: None):
    """Runs one stream to its end. Each response lets the gateway write."""

    async def run():
        def receive(response):
            received(response)
            connection.write_soon()

        caller = Caller(VERIFY, HELLO, receive, next_request)
        connection = streams.connect(Network(), options.run_dir, options.listen, caller)
        return await asyncio.wait_for(connection.run(), 30)

    return asyncio.run(run())


def test_a_worker_that_has_not_started_is_no_problem(options):
    assert talk(options, pytest.fail) is None


def test_even_an_idle_gateway_hears_that_a_worker_has_drained(options):
    responses = []

    def received(response):
        responses.append(response)
        if response.HasField("heartbeat"):  # the next one is not due before the worker ends
            draining.set()

    with worker(options) as draining:
        assert talk(options, received) is None
    assert responses[0].hello == HELLO and responses[-1].heartbeat.draining


@pytest.mark.parametrize("writing", [False, True])
def test_an_error_in_the_gateway_is_raised_and_not_lost(options, writing):
    def fail(*response):
        raise KeyError("a bug")

    with worker(options), pytest.raises(KeyError, match="a bug"):
        talk(options, bool if writing else fail, fail)
