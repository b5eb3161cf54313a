import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1 import kvcache_pb2_grpc
from draftmesh.v1.common_pb2 import Transfer
from kvcache_svc import pieces
from kvcache_svc.shared_memory import PoolFile
from support.commands import free_address
from support.fakes import leading_cached
from support.kvcaches import host_bytes, start_kvcache
from support.meshes import eventually

BLOCK_BYTES = 700_000  # so that pieces span blocks
KEYS = [bytes([number]) for number in range(6)]
DATA = random.Random(0).randbytes(len(KEYS) * BLOCK_BYTES)


def place(block):
    return slice(block * BLOCK_BYTES, (block + 1) * BLOCK_BYTES)


def fill(writer, count):
    blocks = writer.acquire(count, []).result()[0][::-1]
    for index, block in enumerate(blocks):
        host_bytes(writer)[place(block)] = DATA[place(index)]
    writer.publish(blocks, KEYS[:count], 0)
    writer.release(blocks)
    assert leading_cached(writer, KEYS) == count


def start_pull(writer, lease, keys=KEYS):
    results = queue.SimpleQueue()
    return results, writer.pull(lease, keys, results.put)


def pull(writer, lease, keys=KEYS):
    return start_pull(writer, lease, keys)[0].get(timeout=60)


@pytest.fixture
def pair(tmp_path):
    """Gives a lender with six blocks and a borrower with the first two, and audits both after."""
    with ExitStack() as stack:
        services = []

        def start(*flags):
            services.extend(
                stack.enter_context(start_kvcache(tmp_path, 12 * BLOCK_BYTES, *flags))
                for _ in range(2)
            )
            lender, borrower = (stack.enter_context(s.attach(BLOCK_BYTES)) for s in services)
            fill(lender, 6)
            fill(borrower, 2)
            lender.service, borrower.service = services
            return lender, borrower

        yield start
        eventually(lambda: services[1].describe().free_blocks == 12)


@pytest.mark.parametrize(("flag", "transport"), [("auto", "ipc"), ("ipc", "ipc"), ("grpc", "grpc")])
def test_only_missing_blocks_move_and_only_once(pair, flag, transport):
    lender, borrower = pair(f"--kv-transport={flag}")
    pulls = [start_pull(borrower, lease)[0] for lease in [lender.lend(KEYS) for _ in range(3)]]
    transfers = sorted((results.get(timeout=60) for results in pulls), key=lambda t: t.moved_blocks)
    assert transfers == [
        Transfer(outcome="done", transport=transport, moved_blocks=n) for n in (0, 0, 4)
    ]
    blocks, cached = borrower.acquire(6, KEYS).result()
    assert cached == 6 and b"".join(host_bytes(borrower)[place(block)] for block in blocks) == DATA
    borrower.release(blocks)
    assert (lender.service.describe().leases, lender.service.describe().free_blocks) == (0, 12)


class Meddler(kvcache_pb2_grpc.KVCacheServiceServicer):
    """Stands between two services as if it were the lender, on another host."""

    def __init__(self, lender, meddle):
        self.stub, self.meddle = lender.service.stub, meddle

    def DescribeLease(self, request, context):
        lent = self.stub.DescribeLease(request)
        lent.path = lent.path.replace("draftmesh-pools", "elsewhere/draftmesh-pools")
        return lent

    def ReadLease(self, request, context):
        yield from self.meddle(list(self.stub.ReadLease(request)))

    def EndLease(self, request, context):
        try:
            return self.stub.EndLease(request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())


@contextmanager
def meddled_lease(lender, meddle):
    server, lease = grpc.server(ThreadPoolExecutor(4)), lender.lend(KEYS)
    kvcache_pb2_grpc.add_KVCacheServiceServicer_to_server(Meddler(lender, meddle), server)
    lease.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield lease
    finally:
        server.stop(None)


def test_a_bad_transfer_publishes_nothing(pair):
    lender, borrower = pair()

    def flip(sent):
        sent[1].data = bytes([sent[1].data[0] ^ 1]) + sent[1].data[1:]
        return sent

    def end_early(sent):
        lender.service.stub.EndLease(pb.EndLeaseRequest(lease=lease))
        return sent

    for meddle, outcome in [
        (flip, "corrupt"),
        (lambda sent: [sent[1], sent[0], *sent[2:]], "corrupt"),
        (lambda sent: sent[:-1], "corrupt"),
        (lambda sent: 1 / 0, "failed"),
        (end_early, "late"),
    ]:
        with meddled_lease(lender, meddle) as lease:
            assert pull(borrower, lease) == Transfer(outcome=outcome)
        assert leading_cached(borrower, KEYS) == 2

    assert pull(borrower, lender.lend(KEYS), KEYS[::-1]).outcome == "failed"
    unreachable = lender.lend(KEYS)
    unreachable.address = free_address()
    assert pull(borrower, unreachable).outcome == "failed"
    held, _ = borrower.acquire(9, []).result()
    assert pull(borrower, lender.lend(KEYS)).outcome == "no_room"
    borrower.release(held)
    assert leading_cached(borrower, KEYS) == 2
    with meddled_lease(lender, list) as lease:
        assert pull(borrower, lease) == Transfer(outcome="done", transport="grpc", moved_blocks=4)


def test_a_transfer_holds_up_no_other_call_and_a_cancel_frees_its_blocks(pair):
    lender, borrower = pair()
    thaw = threading.Event()
    with meddled_lease(lender, lambda sent: thaw.wait(60) and sent) as lease:
        _, cancel = start_pull(borrower, lease)
        eventually(lambda: borrower.service.describe().free_blocks == 6)
        assert leading_cached(borrower, KEYS) == 2
        cancel()
        eventually(lambda: borrower.service.describe().free_blocks == 12, seconds=10)
        thaw.set()


def test_a_lease_expires(pair):
    lender, borrower = pair("--kv-transfer-timeout=200ms")
    lease = lender.lend(KEYS)
    eventually(lambda: lender.service.describe().free_blocks == 12)
    assert pull(borrower, lease).outcome == "late"


@pytest.mark.parametrize("size", [1, 127, 128, 16384, pieces.PIECE_BYTES])
def test_a_piece_is_the_message_that_the_proto_describes(size, tmp_path):
    memory = PoolFile(tmp_path / "pool").map(size)
    (tmp_path / "pool").write_bytes(DATA[:size])
    [piece] = pieces.send(memory, memory.spans(0, size))
    message = pb.ReadLeaseResponse.FromString(piece)
    assert (message.data, message.SerializeToString()) == (DATA[:size], piece)
