"""Keyed noise: a pure function of a 64-bit key and a token id, with no generator state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftmesh_kernels import _cpu


def gumbel_of(key: int, ids: Sequence[int]) -> list[float]:
    """`gumbel` at a few ids."""
    return _cpu.gumbel_of(key, ids)


def gumbel(key: int, vocab_size: int) -> NDArray[np.float64]:
    """Standard Gumbel noise for each token id, from SplitMix64 at counter `id + 1`."""
    counters = np.arange(1, vocab_size + 1, dtype=np.uint64)
    z = np.uint64(key) + counters * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    # 52 bits and a half are exact in float64, so the uniform is strictly inside (0, 1).
    uniform = ((z >> np.uint64(12)).astype(np.float64) + 0.5) / (1 << 52)
    return _minus_log(_minus_log(uniform))


def _minus_log(x: NDArray[np.float64]) -> NDArray[np.float64]:
    _cpu.log(None, x)
    return -x
