"""Traces a model's layers once, so that later passes on the CPU run no Python between kernels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.interface import CacheShape, Layers

# A bare DLPack capsule costs a tenth of what passing the tensor itself does.
share: Callable[[Tensor], object] = torch._C._to_dlpack


class Traced:
    """Stands for `[rows, width]`. Once the layers drop it, its buffer serves a later result."""

    def __init__(self, tape: "Tape", width: int) -> None:
        self.width, self._tape, self._free = width, tape, tape.free[width]
        if not self._free:
            self._free.append(len(tape.widths))
            tape.widths.append(width)
        self.buffer = self._free.pop()

    def __del__(self) -> None:
        self._free.append(self.buffer)

    def then(self, kernel: Callable[..., None], width: int, *arguments: object) -> Tensor:
        """Notes a call of one of `_cpu.Tape`'s kernels, and stands for its result."""
        result = Traced(self._tape, width)
        numbered = (a.buffer if isinstance(a, Traced) else a for a in arguments)
        kernel(self._tape.calls, *numbered, result.buffer)
        return cast(Tensor, result)


class _TracedAttention:
    def __init__(self, shape: CacheShape) -> None:
        self._width = shape.heads * shape.head_dim

    def rope_and_store(self, layer: int, qkv: Traced, rotations: Traced) -> Tensor:
        return qkv.then(_cpu.Tape.rope_and_store, self._width, layer, qkv, rotations)

    def attend(self, layer: int, queries: Traced, scale: float, window: int | None) -> Tensor:
        return queries.then(_cpu.Tape.attend, self._width, layer, queries, scale, window)


class Tape:
    def __init__(self, layers: Layers, shape: CacheShape, inputs: Sequence[Tensor]) -> None:
        self.calls = _cpu.Tape()
        self.widths: list[int] = []  # of the buffers; the inputs are the first
        self.free: dict[int, list[int]] = defaultdict(list)  # buffers, by width
        held = [Traced(self, x.shape[1]) for x in inputs]  # so that no call overwrites them
        result: Any = layers(_TracedAttention(shape), *held)
        self._result: int = result.buffer

    def play(self, attention: "_cpu.PagedAttention", inputs: Sequence[Tensor]) -> Tensor:
        rows = len(inputs[0])
        buffers = [*inputs, *(torch.empty(rows, width) for width in self.widths[len(inputs) :])]
        self.calls.play(attention, list(map(share, buffers)))
        return buffers[self._result]


def trace(layers: Layers, shape: CacheShape, inputs: Sequence[Tensor]) -> Tape | None:
    """None if the layers call anything but a tape's kernels: all else refuses a `Traced`."""
    try:
        return Tape(layers, shape, inputs)
    except (AttributeError, TypeError):
        return None
