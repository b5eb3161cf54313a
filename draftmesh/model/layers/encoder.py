"""An encoder's layer, built from its spec. It has no cache, and every rank computes all of it."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from draftmesh.model.encoder_spec import BlockNorms, EncoderAttentionSpec, EncoderLayerSpec
from draftmesh.model.layers.mlp import activated
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec
from draftmesh.model.weights.loader import Loader, Norm, Projection

T = TypeVar("T")
Pieces = Generator[None, None, T]  # work that pauses after each piece, and returns its result
_Function = Callable[[Tensor], Tensor]


def finish(pieces: Pieces[T], after_each: Callable[[], None] = lambda: None) -> T:
    try:
        while True:
            next(pieces)
            after_each()
    except StopIteration as end:
        result: T = end.value
        return result


def load_norm(load: Loader, spec: LayerNormSpec | NormSpec) -> _Function:
    if isinstance(spec, NormSpec):
        return load.norm(spec)
    weight, bias = (load.vector(f"{spec.name}.{part}", spec.size) for part in ("weight", "bias"))
    return partial(load.kernels.layer_norm, weight=weight, bias=bias, eps=spec.eps)


class _Clipped:
    """Matrices side by side, whose inputs and outputs are clamped."""

    def __init__(self, load: Loader, parts: dict[LinearSpec, Projection]) -> None:
        self._kernels = load.kernels
        self._parts = [
            (_clamp(load, spec, "input"), load.linear(part), _clamp(load, spec, "output"))
            for spec, part in parts.items()
        ]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = _joined([after(linear(before(x))) for before, linear, after in self._parts], 1)
        return y if residual is None else self._kernels.scale_add(y, 1, residual)


def _clamp(load: Loader, matrix: LinearSpec, side: str) -> _Function:
    module = matrix.name.rpartition(".")[0]
    low, high = (float(load.vector(f"{module}.{side}_{end}")) for end in ("min", "max"))
    return partial(torch.clamp, min=low, max=high)


def _linear(
    load: Loader, clipped: bool, *specs: LinearSpec, head_orders: Sequence[Tensor] = ()
) -> Callable[..., Tensor]:
    """The matrices side by side. `head_orders` are for the first of them."""
    parts = {spec: load.projection(spec) for spec in specs}
    for spec, order in zip(specs, head_orders, strict=False):
        parts[spec] = parts[spec].with_heads_in(order)
    return _Clipped(load, parts) if clipped else load.linear(*parts.values())


def _joined(parts: list[Tensor], dimension: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


class EncoderMlp:
    def __init__(self, spec: MlpSpec, load: Loader, clipped: bool = False) -> None:
        self._activate = partial(activated, load.kernels, spec)
        self._first = _linear(load, clipped, *spec.first)
        self._down = _linear(load, clipped, spec.down)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._down(self._activate(self._first(x)), residual)


class _Attention:
    def __init__(self, spec: EncoderAttentionSpec, load: Loader, clipped: bool) -> None:
        self._spec, self._kernels = spec, load.kernels
        order = torch.tensor(spec.head_order or range(spec.head_dim))
        self._qkv = _linear(
            load, clipped, spec.query, spec.key, spec.value, head_orders=[order, order]
        )
        self.output = _linear(load, clipped, spec.output)
        # Of the first of queries, keys and values.
        self._norms = [
            Norm(load.kernels, norm.weight[order], norm.eps)
            for norm in map(load.norm, spec.qk_norms or ())
        ]
        if eps := spec.value_norm_eps:
            ones = torch.ones(spec.head_dim, device=load.kernels.device)
            self._norms.append(Norm(load.kernels, ones, eps))

    def qkv(self, x: Tensor, rotations: Tensor | None) -> Tensor:
        qkv, spec, kernels = self._qkv(x), self._spec, self._kernels
        if rotations is None and not self._norms:
            return qkv
        parts = kernels.split(qkv, [each.outputs for each in (spec.query, spec.key, spec.value)])
        heads = [part.view(len(x), -1, spec.head_dim) for part in parts]
        for n, norm in enumerate(self._norms):
            heads[n] = norm(heads[n])
        if rotations is not None:
            heads[:2] = [kernels.rotate(each, rotations) for each in heads[:2]]
        return kernels.concat([each.flatten(1) for each in heads])

    def attend(self, qkv: Tensor, lengths: Sequence[int], rows: range) -> Tensor:
        spec = self._spec
        return self._kernels.attend_all(qkv, lengths, spec.heads, spec.kv_heads, spec.scale, rows)


class _Residual:
    """A block's norms, and its addition to the hidden state."""

    def __init__(self, norms: BlockNorms, load: Loader) -> None:
        self._kernels = load.kernels
        self._before, self._after, self._of_sum = (
            load_norm(load, each) if each else None
            for each in (norms.before, norms.after, norms.of_sum)
        )

    def input(self, x: Tensor) -> Tensor:
        return self._before(x) if self._before else x

    def add(self, block: Callable[[Tensor | None], Tensor], x: Tensor) -> Tensor:
        y = self._kernels.scale_add(self._after(block(None)), 1, x) if self._after else block(x)
        return self._of_sum(y) if self._of_sum else y


class EncoderLayer:
    def __init__(self, spec: EncoderLayerSpec, load: Loader) -> None:
        self._attention = _Attention(spec.attention, load, spec.clipped)
        self._mlp = EncoderMlp(spec.mlp, load, spec.clipped)
        self._around_attention = _Residual(spec.attention_norms, load)
        self._around_mlp = _Residual(spec.mlp_norms, load)

    def __call__(
        self, x: Tensor, lengths: Sequence[int], rotations: Tensor | None = None
    ) -> Tensor:
        """x has sequences of those lengths, end to end. `rotations` are as in `Kernels.rotate`."""
        return finish(self.pieces(x, lengths, rotations, len(x)))

    def pieces(
        self, x: Tensor, lengths: Sequence[int], rotations: Tensor | None = None, rows: int = 256
    ) -> Pieces[Tensor]:
        """The same bits, from pieces of at most that many rows. Each row is in two of them."""
        qkv, parts = (yield from self._qkv(x, rotations, rows)), []
        for first in range(0, len(x), rows):
            run = slice(first, first + rows)
            parts.append(
                self._rest(x[run], self._attention.attend(qkv, lengths, range(len(x))[run]))
            )
            yield
        return _joined(parts)

    def first_rows(self, x: Tensor, lengths: Sequence[int], rows: int) -> Pieces[Tensor]:
        """The same for each sequence's first row alone, which is a quarter of the work."""
        qkv, firsts = (yield from self._qkv(x, None, rows)), [0, *accumulate(lengths[:-1])]
        mixed = [self._attention.attend(qkv, lengths, range(row, row + 1)) for row in firsts]
        return self._rest(x[firsts], _joined(mixed))

    def _qkv(self, x: Tensor, rotations: Tensor | None, rows: int) -> Pieces[Tensor]:
        parts = []
        for run in (slice(first, first + rows) for first in range(0, len(x), rows)):
            turns = None if rotations is None else rotations[run]
            parts.append(self._attention.qkv(self._around_attention.input(x[run]), turns))
            yield
        return _joined(parts)

    def _rest(self, x: Tensor, mixed: Tensor) -> Tensor:
        y = self._around_attention.add(partial(self._attention.output, mixed), x)
        return self._around_mlp.add(partial(self._mlp, self._around_mlp.input(y)), y)
