"""The KV-cache service alone: transfers beside the machine's limits, and calls by pool size."""

import itertools
import multiprocessing
import os
import queue
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import numpy as np

from benchmarks.shared.tables import show
from benchmarks.shared.turns import timed
from draftmesh.config.options import KVCacheOptions, PoolSize
from draftmesh.kv.attachment import Attachment
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.groups import Groups
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.table import BlockTable
from draftmesh.runtime import host, process
from draftmesh.runtime.transport.network import Network
from draftmesh.tools.launcher.supervisor import Service, Supervisor
from draftmesh.v1.common_pb2 import Open

BLOCK_BYTES, BLOCKS = 3 << 20, 62  # a prompt of 1,000 tokens for SmolLM2-1.7B
TRANSFER_BYTES, ROUNDS = BLOCK_BYTES * BLOCKS, 25
BARE_PIECES = (256 << 10, 1 << 20, 3 << 20)
PROMPT_TOKENS, BLOCK_SIZE = 32_000, 16


def add_arguments(parser):
    parser.add("--blocks", [10_000, 1_000_000], "in the pools whose calls are timed")


@contextmanager
def attached_pool(sockets, blocks, block_bytes, devices=(), **settings):
    with tempfile.TemporaryDirectory(dir=host.default_shm_dir()) as folder:
        address, pool = (
            f"unix:{sockets}/{os.urandom(4).hex()}",
            PoolSize("target", blocks * block_bytes),
        )
        options = KVCacheOptions(
            run_dir=folder, shm_dir=folder, listen=address, pool=(pool,), **settings
        )
        supervisor = Supervisor([Service("kvcache", "kvcache", options, address)], hang_seconds=600)
        try:
            supervisor.start()
            channel = Network().channel(address)
            attachment = Attachment(channel, "target", block_bytes, process.abort, 1, devices)
            with closing(attachment):
                yield attachment
        finally:
            supervisor.stop()


def serve_bytes(address):
    def stream(request, context):
        return itertools.repeat(bytes(int(request)), TRANSFER_BYTES // int(request))

    server = grpc.server(ThreadPoolExecutor(1))
    server.add_registered_method_handlers(
        "B", {"Read": grpc.unary_stream_rpc_method_handler(stream)}
    )
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def time_transfer(lender, borrower, count=BLOCKS):
    """The borrower's pool holds one prompt, so each round's evicts the last one's."""
    keys, done = [os.urandom(32) for _ in range(count)], queue.SimpleQueue()
    blocks, _ = lender.acquire(count, []).result()
    memory = map_slice(lender.slices[0])
    memory[blocks] = keys[0][0]
    memory[0, 0].item()  # waits for a GPU
    lender.publish(blocks, keys, 0)
    lender.release(blocks)
    lease = lender.lend(keys)
    started = time.perf_counter()
    borrower.pull(lease, keys, done.put)
    assert done.get().moved_blocks == count
    return time.perf_counter() - started


def transfers(sockets):
    source, target = np.ones(TRANSFER_BYTES, np.uint8), np.ones(TRANSFER_BYTES, np.uint8)
    with ExitStack() as stack:
        lender = stack.enter_context(attached_pool(sockets, 2 * BLOCKS, BLOCK_BYTES))
        ipc, by_grpc = (
            stack.enter_context(attached_pool(sockets, BLOCKS, BLOCK_BYTES, kv_transport=transport))
            for transport in ("ipc", "grpc")
        )
        address = f"unix:{sockets}/bare"
        bare = multiprocessing.get_context("spawn").Process(target=serve_bytes, args=(address,))
        bare.start()
        stack.callback(bare.kill)
        read = stack.enter_context(grpc.insecure_channel(address)).unary_stream("/B/Read")

        def drain(piece):
            assert sum(map(len, read(b"%d" % piece, wait_for_ready=True))) == TRANSFER_BYTES

        rounds = [
            {
                "memcpy": timed(np.copyto, target, source),
                "mapping": time_transfer(lender, ipc),
                "gRPC": time_transfer(lender, by_grpc),
            }
            | {f"bare {piece >> 10} KiB": timed(drain, piece) for piece in BARE_PIECES}
            for _ in range(ROUNDS)
        ]
    rates = {way: [TRANSFER_BYTES / each[way] / 1e9 for each in rounds] for way in rounds[0]}
    rows = (
        {"by": way, "median": statistics.median(its), "first": its[0]} for way, its in rates.items()
    )
    show(f"{ROUNDS} transfers of {TRANSFER_BYTES >> 20} MiB, in GB/s", rows)


def calls(sockets, total):
    """As a worker makes them, hashing included, on a pool that is full of cached blocks."""
    with attached_pool(sockets, total, 64) as service:
        pool, count = Coordinator(service, "model", Groups(BLOCK_SIZE)), PROMPT_TOKENS // BLOCK_SIZE
        for _ in range(total // count):
            blocks, _ = service.acquire(count, []).result()
            service.publish(blocks, [os.urandom(32) for _ in blocks], 0)
            service.release(blocks)

        def completed(call, *arguments):
            call(*arguments)
            service.lookup([])  # waits for the calls before it

        def one_round(salt):
            new, again = (BlockTable(Open(cache_salt=salt), [*range(PROMPT_TOKENS)]) for _ in "ab")
            service.lookup([])
            seconds = {
                "acquire, evicting": timed(pool.admit, new, PROMPT_TOKENS - 1),
                "publish": timed(completed, pool.commit, new, PROMPT_TOKENS),
                "lease": timed(completed, lambda: pool.end_lease(pool.lend(new))),
                "release": timed(completed, pool.release, new),
                "acquire, cached": timed(pool.admit, again, PROMPT_TOKENS - 1),
            }
            assert again.published == count - 1
            pool.release(again)
            return seconds

        rounds = [one_round(str(salt)) for salt in range(300)]
    ms = {call: [1000 * each[call] for each in rounds] for call in rounds[0]}
    rows = (
        {"call": c, "median": statistics.median(its), "longest": max(its)} for c, its in ms.items()
    )
    show(f"{PROMPT_TOKENS:,} tokens in a pool of {total:,} blocks, in ms", rows)


def run(options):
    with tempfile.TemporaryDirectory() as sockets:
        transfers(sockets)
        for size in options.blocks:
            calls(sockets, size)
