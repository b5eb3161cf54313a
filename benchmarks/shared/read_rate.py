"""The rate at which this machine reads memory, which bounds plain decoding."""

import ctypes
import itertools
import mmap
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import ROOT

_BYTES = 1 << 30  # far more than the caches hold
_PATTERNS = list(itertools.product((1, 2, 4, 8), (0, 1024, 4096)))  # streams, bytes to prefetch


class ReadRate:
    def __init__(self, threads):
        source, library = Path(__file__).with_suffix(".c"), ROOT / "build/read_rate.so"
        library.parent.mkdir(exist_ok=True)
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        self._read = ctypes.CDLL(str(library)).read_all
        self._read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        memory = mmap.mmap(-1, _BYTES, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = np.frombuffer(memory, np.uint8)
        self._buffer.fill(1)  # untouched pages would all be one page of zeros
        self._threads = threads

    def sample(self):
        """Bytes a second, by the best of several patterns: a limit must not be too low."""
        share, seconds = _BYTES // self._threads // 4096 * 4096, []
        starts = [self._buffer.ctypes.data + share * thread for thread in range(self._threads)]
        with ThreadPoolExecutor(self._threads) as pool:  # ctypes lets go of the GIL
            for pattern in _PATTERNS:
                started = time.perf_counter()
                for reading in [pool.submit(self._read, at, share, *pattern) for at in starts]:
                    reading.result()
                seconds.append(time.perf_counter() - started)
        return share * self._threads / min(seconds)
