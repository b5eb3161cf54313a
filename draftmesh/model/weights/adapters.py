"""Reads LoRA adapters' matrices, and applies each row's own adapter within one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from draftmesh.model.checkpoint.adapters import (
    AdapterCheckpoint,
    LoraSpec,
    tensor_names,
    text_tensor_name,
)
from draftmesh.model.checkpoint.files import damaged
from draftmesh.model.weights.reader import ALL, HeldWeights
from draftmesh_kernels import Kernels

Packed = TypeVar("Packed")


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
        for module, tensor in adapter.saved.items():  # under the base's names too
            tensors[f"{module}.weight"] = whole = tensors[text_tensor_name(tensor.name)]
            self._require_finite(module, whole.float())

    def delta(self, module: str, shape: tuple[int, int], rows: slice, columns: slice) -> Delta:
        """For that part of a module's matrix."""
        outputs, inputs = shape
        if (spec := self.checkpoint.modules.get(module)) is None:
            return Delta(torch.empty(0, inputs)[:, columns], torch.empty(outputs, 0)[rows])
        return self._delta(module, spec, rows, columns)

    def end_delta(self, module: str) -> Delta | None:
        """For the embeddings or the output layer."""
        if (spec := self.checkpoint.ends.get(module)) is None:
            return None
        self.note(f"{module} times {spec.scale}")
        return self._delta(module, spec, ALL, ALL)

    def _delta(self, module: str, spec: LoraSpec, rows: slice, columns: slice) -> Delta:
        a, b = tensor_names(module)
        down = self.read(a, (spec.rank, spec.inputs), ALL, columns).float()
        up = self.read(b, (spec.outputs, spec.rank), rows).float() * spec.scale
        self._require_finite(module, down, up)
        return Delta(down, up)

    def _require_finite(self, module: str, *tensors: Tensor) -> None:
        if not all(each.isfinite().all() for each in tensors):
            raise damaged(self.checkpoint.weights, f"{module} has NaN or infinite weights")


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


def pack_lora(
    kernels: Kernels,
    dtype: torch.dtype,
    parts: Sequence[Deltas],
    adapters: Sequence[AdapterWeights],
) -> Lora | None:
    """None if no adapter changes any of the parts. Adapters are never quantised."""
    deltas = [part.of(adapters) for part in parts]
    adapted = any(delta.rank for part in deltas for delta in part)
    return Lora(kernels, dtype, deltas) if adapted else None


class SavedNorms:
    """The weights that some adapters have in place of a norm's."""

    def __init__(self, kernels: Kernels, weights: Sequence[Tensor | None], eps: float) -> None:
        """`weights` has an entry for every adapter."""
        self._kernels, self._eps = kernels, eps
        its_rows = torch.eye(len(weights), device=kernels.device)
        self._own = [(w, its_rows[n].clone()) for n, w in enumerate(weights) if w is not None]
        self._less = torch.tensor([-float(w is not None) for w in weights], device=kernels.device)

    def replace(self, x: Tensor, normed: Tensor, adapters: Tensor) -> Tensor:
        """Those adapters' rows lose the base's result and gain their own. Both sums are exact."""
        kernels = self._kernels
        own = [(kernels.rms_norm(x, weight, self._eps), rows) for weight, rows in self._own]
        for term, factors in [(normed, self._less), *own]:
            chosen = kernels.scale_add_chosen(term.view(len(x), 1, -1), adapters, factors, None)
            normed = kernels.scale_add(chosen.view(len(x), -1), 1, normed)
        return normed


@dataclass(eq=False)
class AdapterSlot(Generic[Packed]):
    """Where a part of a model has its adapters, so that they can be replaced."""

    pack: Callable[[Sequence[AdapterWeights]], Packed | None]  # None if they leave the part alone
    packed: Packed | None = None
