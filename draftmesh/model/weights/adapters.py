"""Reads LoRA adapters' matrices, and applies each row's own adapter within one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from draftmesh.model.checkpoint.adapters import AdapterCheckpoint, tensor_names, text_tensor_name
from draftmesh.model.checkpoint.files import damaged
from draftmesh.model.weights.reader import ALL, HeldWeights
from draftmesh_kernels import Kernels


@dataclass(frozen=True)
class Delta:
    """What an adapter adds to a matrix: `up @ down`. Of rank 0 if it leaves the matrix alone."""

    down: Tensor  # A: [rank, inputs]
    up: Tensor  # B, times the adapter's scale: [outputs, rank]

    @property
    def rank(self) -> int:
        return len(self.down)

    def rows(self, outputs: Tensor | slice) -> "Delta":
        return Delta(self.down, self.up[outputs])

    def times(self, factors: Tensor) -> "Delta":
        """A factor for each output."""
        return Delta(self.down, self.up * factors[:, None])

    def transposed(self) -> "Delta":
        return Delta(self.up.T, self.down.T)

    def padded(self, rank: int) -> "Delta":
        more = rank - self.rank
        return Delta(functional.pad(self.down, (0, 0, 0, more)), functional.pad(self.up, (0, more)))


class AdapterWeights(HeldWeights):
    def __init__(self, adapter: AdapterCheckpoint) -> None:
        """Copies its tensors, since it is packed again with each new set, perhaps much later."""
        tensors = {text_tensor_name(n): t.clone() for n, t in load_file(adapter.weights).items()}
        super().__init__(f"the adapter {adapter.name}", tensors)
        self.checkpoint = adapter

    def delta(self, module: str, shape: tuple[int, int], rows: slice, columns: slice) -> Delta:
        """For that part of a module's matrix."""
        outputs, inputs = shape
        if (spec := self.checkpoint.modules.get(module)) is None:
            return Delta(torch.empty(0, inputs)[:, columns], torch.empty(outputs, 0)[rows])
        a, b = tensor_names(module)
        down = self.read(a, (spec.rank, inputs), ALL, columns).float()
        up = self.read(b, (outputs, spec.rank), rows).float() * spec.scale
        if not (down.isfinite().all() and up.isfinite().all()):
            raise damaged(self.checkpoint.weights, f"{module} has NaN or infinite weights")
        return Delta(down, up)


@dataclass(frozen=True)
class Deltas:
    """How any adapters' deltas for a matrix are read. It holds none of the base's weights."""

    of: Callable[[Sequence[AdapterWeights]], Sequence[Delta]] = lambda adapters: ()

    def each(self, change: Callable[[Delta], Delta]) -> "Deltas":
        return Deltas(lambda adapters: [*map(change, self.of(adapters))])

    def split(self, parts: Sequence[slice]) -> "Deltas":
        """Each delta's rows as that many deltas."""
        return Deltas(lambda adapters: [d.rows(part) for d in self.of(adapters) for part in parts])


class Lora:
    """All adapters' deltas for a linear layer whose parts lie side by side.

    The parts share one product with A. Each has its own with B, as one matrix for all of them
    would be mostly zeros.
    """

    def __init__(
        self, kernels: Kernels, dtype: torch.dtype, parts: Sequence[Sequence[Delta]]
    ) -> None:
        """Each part has a delta for every adapter."""
        self._kernels, count = kernels, len(parts[0])
        self._ranks = [max(1, *(delta.rank for delta in part)) for part in parts]
        parts = [[d.padded(r) for d in part] for part, r in zip(parts, self._ranks, strict=True)]
        downs = (torch.cat([delta.down for delta in its]) for its in zip(*parts, strict=True))
        self._down = kernels.stack(([down.to(dtype)] for down in downs), count)
        self._ups = [kernels.stack(([d.up.to(dtype)] for d in part), count) for part in parts]

    def __call__(self, x: Tensor, adapters: Tensor) -> Tensor:
        """As `Stack.chosen`: what each row's adapter adds, which is zeros for a row with none."""
        low = self._down.chosen(x, adapters)
        if len(self._ups) == 1:
            return self._ups[0].chosen(low, adapters)
        lows = zip(self._ups, self._kernels.split(low, self._ranks), strict=True)
        return self._kernels.concat([up.chosen(its, adapters) for up, its in lows])

    def add(self, x: Tensor, adapters: Tensor, residual: Tensor | None) -> Tensor:
        """For x `[rows, inputs]` and adapters `[rows, 1]`."""
        y = self(x.view(len(x), 1, -1), adapters).view(len(x), -1)
        return y if residual is None else self._kernels.scale_add(y, 1, residual)


@dataclass(eq=False)
class AdapterSlot:
    """Where a linear layer has its adapters, so that they can be replaced."""

    kernels: Kernels
    dtype: torch.dtype
    parts: Sequence[Deltas]
    lora: Lora | None = None

    def pack(self, adapters: Sequence[AdapterWeights]) -> Lora | None:
        """None if no adapter changes any of the parts. Adapters are never quantised."""
        parts = [part.of(adapters) for part in self.parts]
        adapted = any(delta.rank for part in parts for delta in part)
        return Lora(self.kernels, self.dtype, parts) if adapted else None
