"""Calls the C++ kernels, or records the calls, so that later passes run no Python between them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from draftmesh_kernels import _cpu

# A bare DLPack capsule costs a tenth of what passing the tensor itself does.
share: Callable[[Tensor], object] = torch._C._to_dlpack


class _Buffer:
    """Goes back to its free list once the layers have dropped every view of it."""

    def __init__(self, free: list[Tensor], size: int, dtype: torch.dtype) -> None:
        self._free, self.tensor = free, free.pop() if free else torch.empty(size, dtype=dtype)

    def __del__(self) -> None:
        self._free.append(self.tensor)


class Traced:
    """An activation while layers are traced. It has a shape and can be reshaped, but no values.

    Any torch operation refuses it, so nothing can fall off the tape unnoticed.
    """

    def __init__(self, tape: "Tape", buffer: _Buffer, shape: Sequence[int]) -> None:
        self.tape, self._buffer, self.tensor = tape, buffer, buffer.tensor.view(*shape)
        self.shape = self.tensor.shape

    def __len__(self) -> int:
        return len(self.tensor)

    def view(self, *shape: int) -> "Traced":
        return Traced(self.tape, self._buffer, shape)

    def contiguous(self) -> "Traced":
        return self

    def __sub__(self, amount: int) -> Tensor:
        """Of int32 ids."""
        return call(_cpu.subtract, self, amount, self.tape.empty(self.shape, torch.int32))


class Tape:
    def __init__(
        self,
        layers: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        rows: int,
        prepared: Sequence["_cpu.Prepared"] = (),
    ) -> None:
        """Traces `layers`, which uses `prepared`, for inputs like these, of up to `rows` rows."""
        self.calls = _cpu.Tape(rows, prepared)
        self.kept: list[object] = []  # the calls' arguments, to which C++ holds bare pointers
        self._free: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        traced = [self.empty((rows, x.shape[1]), x.dtype) for x in inputs]
        result = cast(Traced, layers(*traced)).tensor
        self.calls.set_ends([share(x.tensor) for x in traced], share(result))
        self._row_shape = result.shape[1:]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        return Traced(self, _Buffer(self._free[prod(shape), dtype], prod(shape), dtype), shape)

    def play(self, prepared: Sequence["_cpu.Prepared"], inputs: Sequence[Tensor]) -> Tensor:
        y = torch.empty(inputs[0].shape[0], *self._row_shape)
        self.calls.play(prepared, [share(x.contiguous()) for x in inputs], share(y))
        return y


def result_of(x: Any, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Room for the result of a kernel that takes x."""
    if isinstance(x, Traced):
        return cast(Tensor, x.tape.empty(shape, dtype))
    return torch.empty(shape, dtype=dtype)


def call(kernel: Callable[..., None], *arguments: Any) -> Tensor:
    """Runs one of `_cpu`'s kernels, or records it if its last argument is traced. Returns that."""
    last, calls = arguments[-1], None
    if isinstance(last, Traced):
        arguments = tuple(each.tensor if isinstance(each, Traced) else each for each in arguments)
        last.tape.kept.append(arguments)
        calls = last.tape.calls
    kernel(calls, *[share(each) if isinstance(each, Tensor) else each for each in arguments])
    return cast(Tensor, last)


def call_python(function: Callable[..., Tensor], shape: Sequence[int], *inputs: Any) -> Tensor:
    """Runs a function of torch's, or has the tape run it. `shape` is its result's."""
    if not isinstance(inputs[0], Traced):
        return function(*inputs)
    tape: Tape = inputs[0].tape
    result = tape.empty(shape, torch.float32)
    buffers, output = [x.tensor for x in inputs], result.tensor

    def play(rows: int) -> None:
        output[:rows] = function(*(buffer[:rows] for buffer in buffers))

    tape.kept.append(play)
    tape.calls.record_python(play)
    return cast(Tensor, result)


@contextmanager
def taping_only(keys: Any, key: int) -> Iterator[None]:
    """Kernels that are recorded meanwhile skip all rows but the consecutive ones with that key."""
    if isinstance(keys, Traced):
        keys.tape.calls.select(share(keys.tensor), key)
    yield
    if isinstance(keys, Traced):
        keys.tape.calls.select_all()
