"""Each operation in plain torch, on any device. Right to rounding, but not row-invariant."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels import noise
from draftmesh_kernels.filters import Filter, dropped
from draftmesh_kernels.formats import Weight, as_floats
from draftmesh_kernels.indexing import indices, rows_of
from draftmesh_kernels.interface import (
    CacheShape,
    Choices,
    KVCache,
    Matrix,
    Partial,
    Routing,
    Stack,
    StateCache,
    StateShape,
)
from draftmesh_kernels.reference_cache import ReferenceCache, rotate
from draftmesh_kernels.reference_states import ReferenceStates

_FILTERED_ROWS = 4  # at a time, so that their float64 copies stay in the cache
_QUERIES = 256  # of an encoder at a time, which bounds the memory of their scores


def _ranked(x: Tensor) -> Tensor:
    """Ties go to the lower index. In `topk` their order depends on the batch."""
    return x.argsort(dim=1, descending=True, stable=True)


class ReferenceMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = functional.linear(x, self._weight.float(), bias)
        return y if residual is None else y + residual

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self._weight[list(ids)].float()


class ReferenceStack:
    def __init__(self, matrices: list[Matrix]) -> None:
        self._matrices = matrices

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        x = x.expand(*which.shape, -1)
        products = [matrix.linear(x[which == i]) for i, matrix in enumerate(self._matrices)]
        y = x.new_zeros(*which.shape, products[0].shape[1])
        for index, product in enumerate(products):
            y[which == index] = product
        return y

    def each(self, x: Tensor) -> Tensor:
        return torch.stack([m.linear(x[:, i]) for i, m in enumerate(self._matrices)], 1)


class ReferenceKernels:
    name = "reference"
    asynchronous = True  # as it is on a GPU, so that the CPU's tests cover what callers do then
    taped_rows = 0

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    @property
    def arithmetic(self) -> str:
        return self.name

    def matrix(self, *parts: Weight) -> Matrix:
        return ReferenceMatrix(torch.cat([as_floats(part) for part in parts]).to(self.device))

    def stack(self, matrices: Iterable[Sequence[Weight]], count: int) -> Stack:
        return ReferenceStack([self.matrix(*parts) for parts in matrices])

    def cache(self, memory: Tensor, shape: CacheShape) -> KVCache:
        return ReferenceCache(memory, shape)

    def states(self, memory: Tensor, shape: StateShape) -> StateCache:
        return ReferenceStates(memory, shape)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def activate(self, x: Tensor, kind: str) -> Tensor:
        if kind == "relu2":
            return x.relu().square()
        if kind == "tanh":
            return x.tanh()
        return functional.gelu(x, approximate={"gelu_erf": "none", "gelu_tanh": "tanh"}[kind])

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    def gated_gelu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.gelu(gate, approximate="tanh") * up

    def gated_clamped(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        gate, up = x.chunk(2, -1)
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def scale_add(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return x * factor if residual is None else x * factor + residual

    def scale_add_chosen(
        self, x: Tensor, which: Tensor, scales: Tensor, biases: Tensor | None
    ) -> Tensor:
        held = which.clamp(0, len(scales) - 1)
        y = x * scales[held][..., None]
        return (y if biases is None else y + biases[held]) * (held == which)[..., None]

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(sizes), -1)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def rotate(self, heads: Tensor, rotations: Tensor) -> Tensor:
        return rotate(heads, rotations)

    def weighted_sum(self, x: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        total = (x * weights[..., None]).sum(1)
        return total if residual is None else total + residual

    def convolve_blocks(
        self, x: Tensor, places: Tensor, base: Tensor, deltas: Tensor, residual: Tensor | None
    ) -> Tensor:
        weights, total = base.view(-1, x.shape[1]), torch.zeros_like(x)
        for tap, delta in enumerate(deltas.chunk(len(weights), 1)):
            factors = weights[tap] + delta.repeat_interleave(x.shape[1] // delta.shape[1], 1)
            total = total + torch.where(places >= tap, factors * x.roll(tap, 0), 0)
        return total if residual is None else total + residual

    def row_sums(self, x: Tensor) -> Tensor:
        return x.sum(1, keepdim=True)

    def route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        if routing.sigmoid:
            scores = logits.sigmoid()
        else:
            scores = (logits - logits.amax(1, keepdim=True)).exp()
            scores = scores / self.row_sums(scores)
        merits = torch.unflatten(scores + bias, 1, (routing.groups, -1))
        if routing.top_groups < routing.groups:
            leaders = merits.topk(min(merits.shape[2], 2 if routing.sigmoid else 1)).values
            closed = _ranked(leaders.sum(2))[:, routing.top_groups :, None]
            merits = merits.scatter(1, closed.expand(-1, -1, merits.shape[2]), -torch.inf)
        experts = _ranked(merits.flatten(1))[:, : routing.top_k]
        weights = scores.gather(1, experts)
        if routing.normalize:
            weights = weights / (self.row_sums(weights) + 1e-20)
        return experts.int(), weights * routing.scale

    def attend_piece(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
    ) -> Partial:
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        if causal:
            later = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
            scores = scores.masked_fill(later, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), values), scores.logsumexp(2).T

    def attend_all(
        self,
        qkv: Tensor,
        lengths: Sequence[int],
        heads: int,
        kv_heads: int,
        scale: float,
        rows: range,
    ) -> Tensor:
        """A sequence alone decides the shapes of its products, so on a GPU its bits too."""
        by_head, results = qkv.view(len(qkv), heads + 2 * kv_heads, -1).transpose(0, 1), []
        for length, end in zip(lengths, accumulate(lengths), strict=True):
            queries, *both = torch.split(by_head, [heads, kv_heads, kv_heads])
            for first in range(end - length, min(end, rows.stop), _QUERIES):
                if (last := min(end, first + _QUERIES)) <= rows.start:
                    continue
                keys, values = (
                    each[:, end - length : end].repeat_interleave(heads // kv_heads, 0)
                    for each in both
                )
                mixed = ((queries[:, first:last] * scale) @ keys.mT).softmax(2) @ values
                results.append(mixed[:, max(0, rows.start - first) : rows.stop - first])
        return torch.cat(results, 1).transpose(0, 1).flatten(1)

    def merge(self, first: Partial, second: Partial) -> Partial:
        total = torch.logaddexp(first[1], second[1])
        share = (second[1] - total).exp().nan_to_num()  # both may be -inf
        return first[0].lerp_(second[0], share[..., None]), total

    def filter(self, logits: Tensor, filters: Mapping[int, Filter]) -> None:
        alike = defaultdict(list)
        for row, settings in filters.items():
            alike[settings].append(row)
        for settings, rows in alike.items():
            for index in torch.split(indices(rows, logits.device), _FILTERED_ROWS):
                its = logits.index_select(0, index)
                its.masked_fill_(dropped(its, settings, self.asynchronous), -torch.inf)
                logits.index_copy_(0, index, its)

    def sample(
        self, logits: Tensor, temperatures: Sequence[float], keys: Sequence[int], count: int = 1
    ) -> tuple[Tensor, Tensor]:
        scores = logits.double()
        for row, temperature, key in zip(scores, temperatures, keys, strict=True):
            if temperature:
                row /= temperature
                row += torch.from_numpy(noise.gumbel(key, len(row))).to(row.device)
        ranked, ids = scores.sort(descending=True, stable=True)
        units = ranked.new_tensor([temperature or 1 for temperature in temperatures])
        return ids[:, :count], (ranked[:, :count] * units[:, None]).float()

    def choices(
        self,
        logits: Tensor,
        rows: Sequence[int],
        temperatures: Sequence[float],
        keys: Sequence[int],
        count: int = 1,
        sharpness: float = 1,
    ) -> list[Choices]:
        ids, scores = self.sample(rows_of(logits, rows), temperatures, keys, count)
        shares = (sharpness * scores.double()).softmax(1).nan_to_num().to("cpu", non_blocking=True)
        return list(zip(ids.cpu().tolist(), shares.tolist(), strict=True))
