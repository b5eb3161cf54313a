"""The time from `draftmesh serve` to its first token, and the peak memory of all its processes."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.peers.results import Table
from benchmarks.peers.rig import is_gguf, weight_bytes
from benchmarks.shared.servers import tokenized
from draftmesh.model.checkpoint.gguf.locate import locate

_SAMPLE_SECONDS = 0.25


def _peak(shm_dir, stopped):
    """The most bytes that our child processes held besides the used cache, and that cache."""
    peak = (0, 0)
    while not stopped.wait(_SAMPLE_SECONDS):
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            cache = sum(path.stat().st_blocks * 512 for path in shm_dir.rglob("*"))
            children = psutil.Process().children(recursive=True)
            peak = max(peak, (sum(p.memory_full_info().pss for p in children) - cache, cache))
    return peak


def _start(rig):
    """The seconds until the mesh is ready, and until its first token."""
    started = time.perf_counter()
    with rig.start_mesh("start") as mesh:
        ready, [prompt] = (
            time.perf_counter() - started,
            tokenized(mesh.client, rig.conversations[:1]),
        )
        return ready, ready + mesh.complete(prompt, 8).first_seconds


def _memory(rig):
    """Has a start of its own, since sampling takes part of a core from it."""
    options, stopped = rig.options, threading.Event()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm_dir, ThreadPoolExecutor(1) as sampler:
        peak = sampler.submit(_peak, Path(shm_dir), stopped)
        try:
            with rig.start_mesh("memory", "--shm-dir", shm_dir) as mesh:
                for prompt in tokenized(mesh.client, rig.conversations[: options.memory_count]):
                    mesh.complete(prompt, options.max_tokens)
                stopped.set()
                return peak.result()
        finally:
            stopped.set()


def footprint(rig):
    """Must run while no other server does."""
    for part in (part for name in rig.models if is_gguf(name) for part in locate(name, None)):
        with part.open("rb") as file:  # into the page cache
            while file.read(1 << 24):
                continue
    (ready, first), (held, cache) = _start(rig), _memory(rig)
    weights = weight_bytes(rig.model) / 1e9
    row = {
        "seconds until ready": ready,
        "until the first token": first,
        "peak GB, less the used cache": held / 1e9,
        "used cache then, GB": cache / 1e9,
        "the target's weights, GB": weights,
    }
    yield [Table("Start and memory", [row])]
