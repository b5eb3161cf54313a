"""Small cases of every kernel, with the digests that the one arithmetic gives them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cpu import CpuKernels
from draftmesh_kernels.formats import (
    RUN,
    BitField,
    BlockFp8,
    Codebook,
    Grouped,
    Int8,
    Quantized,
    Weight,
)
from draftmesh_kernels.interface import (
    ONE_ARITHMETIC,
    CacheShape,
    DeltaNetWeights,
    Kernels,
    MambaWeights,
    Routing,
    Span,
    SparseAttention,
    StateShape,
)

_ROWS = 39  # a tile of AMX's, and some left over for each smaller one
_TREE = [-1, 0, -1, 1, 2]


class Inputs:
    """Numbers that depend on no library's generator."""

    def __init__(self, seed: str) -> None:
        self._seed = seed.encode()

    def size(self, usual: int) -> int:
        return usual

    def bytes(self, *shape: int) -> Tensor:
        self._seed = hashlib.sha256(self._seed).digest()
        data = bytearray(hashlib.shake_128(self._seed).digest(math.prod(shape)))
        return torch.frombuffer(data, dtype=torch.int8).view(shape)

    def floats(self, *shape: int) -> Tensor:
        return self.bytes(*shape).float() * (1 / 61)  # with all bits of a mantissa in use


def _products(kernels: Kernels, draw: Inputs, weight: Weight) -> Iterator[Tensor]:
    (outputs, inputs), matrix = weight.shape, kernels.matrix(weight)
    yield matrix.linear(draw.floats(1, inputs), draw.floats(outputs), draw.floats(1, outputs))
    yield matrix.linear(draw.floats(draw.size(_ROWS), inputs))
    yield matrix.embed([outputs - 1])


def _floats(dtype: torch.dtype, kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    weight = draw.floats(draw.size(33), draw.size(71)).to(dtype)
    weight[0, 0] = 1e-39  # a denormal
    yield from _products(kernels, draw, weight)


def _whole_numbers(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    """Their sums are exact in any order, so AMX's bfloat16 sums must give them too."""
    weight = draw.bytes(draw.size(33), draw.size(71)).bfloat16()
    yield kernels.matrix(weight).linear(draw.bytes(draw.size(_ROWS), weight.shape[1]).float())


def _bytes(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    outputs, inputs = draw.size(33), draw.size(71)
    values = draw.bytes(outputs, inputs)
    int8 = {"values": values, "scales": draw.floats(outputs, 1)}
    fp8 = {"values": values.view(torch.uint8), "scales": draw.floats(outputs, -(-inputs // 32))}
    yield from _products(kernels, draw, Quantized(Int8(), inputs, int8))
    yield from _products(kernels, draw, Quantized(BlockFp8(32), inputs, fp8))


def _grouped(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    """Each kernel of `grouped::has_kernel` for plain codes and tables."""
    outputs, inputs = draw.size(33), draw.size(120)
    blocks = -(-inputs // (2 * RUN))
    table = tuple(draw.bytes(16).view(torch.uint8).tolist())
    kinds = [(bits, 1, offsets, ()) for bits in (4, 5, 8) for offsets in (False, True)]
    kinds += [(2, 2, True, ()), (3, 2, False, ()), (6, 2, False, ()), (4, 1, False, table)]
    for bits, groups, offsets, codes in kinds:
        fields = tuple(BitField(str(width), width) for width in (8, 4, 2, 1) if bits & width)
        tensors = {
            field.name: draw.bytes(outputs, blocks * 8 * field.width).view(torch.uint8)
            for field in fields
        }
        for name in ("scale", "offset")[: 1 + offsets]:
            tensors[f"{name}s"] = draw.floats(outputs, blocks).half()
            tensors[f"{name}_factors"] = draw.bytes(outputs, blocks * 2 * groups)
        layout = Grouped(bits, fields, 0 if offsets else 1 << bits - 1, codes)
        yield from _products(kernels, draw, Quantized(layout, inputs, tensors))


def _small_codes(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    """The kernels for codebooks, and for fp8 factors."""
    outputs, inputs = draw.size(33), draw.size(120)
    runs, table = -(-inputs // RUN), tuple(draw.bytes(16).view(torch.uint8).tolist())
    layouts = [(2, Grouped(4, (BitField("codes", 4),), 128, table, fp8_factors=True))]
    for groups, span, high_bits, signs in ((1, 4, 1, 1), (2, 8, 2, 1), (1, 8, 0, 0)):
        book = Codebook.of(draw.bytes(256 << high_bits, span) & 7, high_bits)
        fields = (BitField("signs", 1),) * signs
        layouts.append((groups, Grouped(4, fields, 128, table, codebook=book)))
    for groups, layout in layouts:
        sizes = {field.name: field.width * RUN // 8 for field in layout.fields}
        sizes |= {"indices": layout.codebook.run_bytes} if layout.codebook else {}
        tensors = {n: draw.bytes(outputs, runs * k).view(torch.uint8) for n, k in sizes.items()}
        tensors["scales"] = draw.floats(outputs, 1)
        tensors["scale_factors"] = draw.bytes(outputs, runs * groups)
        yield from _products(kernels, draw, Quantized(layout, inputs, tensors))


def _attention(dtype: torch.dtype, kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    """The tree lies across the end of a segment."""
    size, block_size, trunk = 2 * draw.size(12), draw.size(16), 254
    end, heads = trunk + len(_TREE), 1 + draw.size(1)
    blocks = range(-(-end // block_size))
    for latent in (0, size - 1):
        shape = CacheShape(1, heads, 1, size, block_size, dtype, latent)
        pool = kernels.cache(torch.zeros(len(blocks), shape.block_bytes, dtype=torch.uint8), shape)
        whole = pool.attention([Span(blocks, 0, end, _TREE)])
        if latent:
            whole.store_latents(0, draw.floats(end, size))
        else:
            qkv = draw.floats(end, (heads + 2) * size)
            yield whole.rope_and_store(0, qkv, draw.floats(end, size))
        rows = draw.size(9)
        last = pool.attention([Span(blocks, end - rows, end, _TREE)])
        queries = draw.floats(rows, heads * size)
        yield last.attend(0, queries, 0.2, None)
        if not latent:
            yield last.attend(0, queries, 0.2, draw.size(20), draw.floats(heads))


def _recurrence(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    shape = StateShape(1, 1, 2, draw.size(9), draw.size(115), 4)
    memory = torch.zeros(1, shape.values)
    states, trunk = kernels.states(memory, shape), draw.size(3)
    convolution, norm = draw.floats(4 * shape.channels), draw.floats(shape.value_dim)
    weights = DeltaNetWeights(convolution, draw.floats(2).abs(), draw.floats(2), norm, 1e-6)
    x = draw.floats(trunk + len(_TREE), shape.channels + 2 * shape.value_dim + 4)
    yield states.attention([Span([], 0, len(x), _TREE)]).delta_net(0, x, weights)
    states.commit([(0, [trunk, trunk + 1])])
    yield memory


def _mamba(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    shape = StateShape(1, 1, 2, draw.size(9), draw.size(51), 4, delta_rule=False)
    states, channels = kernels.states(torch.zeros(1, shape.values), shape), shape.channels
    convolution, rates = draw.floats(4 * channels), draw.floats(2).abs()
    weights = MambaWeights(
        convolution, rates, draw.floats(2), draw.floats(channels), draw.floats(2)
    )
    x = draw.floats(draw.size(3) + len(_TREE), channels + 2 * shape.value_dim + 2)
    yield states.attention([Span([], 0, len(x), _TREE)]).mamba(0, x, weights)
    yield kernels.activate(x, "relu2")


def _sparse_attention(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    size, index, heads, end = draw.size(20), draw.size(9), draw.size(18), draw.size(20) + len(_TREE)
    shape = CacheShape(1, 2, 1, size + index, end, torch.bfloat16, size, chosen=draw.size(8))
    pool = kernels.cache(torch.zeros(1, shape.block_bytes, dtype=torch.uint8), shape)
    attention = cast(SparseAttention, pool.attention([Span([0], 0, end, _TREE)]))
    attention.store_latents(0, draw.floats(end, shape.head_dim))
    slots = attention.choose_keys(0, draw.floats(end, heads * index), draw.floats(end, heads))
    yield slots.float()
    yield attention.attend_chosen(0, draw.floats(end, 2 * size), slots, 0.2)


def _rows(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    size = draw.size(37)
    x, y, both = draw.floats(3, size), draw.floats(3, size), draw.floats(3, 2 * size) * 9
    yield kernels.rms_norm(x, y[0], 1e-5)
    yield kernels.gated_silu(both)
    yield kernels.gated_gelu(both)
    yield kernels.gated_clamped(both, 1.7, 7)
    yield kernels.sigmoid_gate(x, y)
    yield kernels.soft_cap(both, 30)
    yield kernels.scale_add(x, 0.22, y)
    experts, weights = kernels.route(draw.floats(3, 5), torch.zeros(5), Routing(2, normalize=True))
    stack = kernels.stack(([draw.floats(7, size)] for _ in range(4)), 4)
    chosen = stack.chosen(draw.floats(3, 2, size), experts)
    chosen = kernels.scale_add_chosen(chosen, experts, draw.floats(4), draw.floats(4, 7))
    yield kernels.weighted_sum(chosen, weights, draw.floats(3, 7))


def _encoder(kernels: Kernels, draw: Inputs) -> Iterator[Tensor]:
    """The second sequence has two segments."""
    size, lengths = draw.size(19), [draw.size(7), 256 + draw.size(5)]
    x = draw.floats(3, size)
    yield kernels.layer_norm(x, draw.floats(size), draw.floats(size), 1e-5)
    for kind in ("gelu_erf", "gelu_tanh", "tanh"):
        yield kernels.activate(x * 3, kind)
    qkv = draw.floats(sum(lengths), 4 * size)
    yield kernels.attend_all(qkv, lengths, 2, 1, 0.2, range(1, lengths[0] + draw.size(9)))


Case = Callable[[Kernels, Inputs], Iterable[Tensor]]

# Each case and its digest. They change only with ARITHMETIC_VERSION.
CASES: dict[str, tuple[Case, str]] = {
    "float32 weights": (partial(_floats, torch.float32), "e80ea8421d2d"),
    "float16 weights": (partial(_floats, torch.float16), "9b16c47f7cf1"),
    "bfloat16 weights": (partial(_floats, torch.bfloat16), "001747d8cf8c"),
    "whole bfloat16 weights": (_whole_numbers, "6660352f4ebd"),
    "int8 and fp8 weights": (_bytes, "cc795fccc58b"),
    "grouped weights": (_grouped, "84f3f9b9cf2e"),
    "codebooks and fp8 factors": (_small_codes, "53fc6515b77f"),
    "float32 attention": (partial(_attention, torch.float32), "b014ac66ba0b"),
    "bfloat16 attention": (partial(_attention, torch.bfloat16), "acb051717b8a"),
    "fp8 attention": (partial(_attention, torch.float8_e4m3fn), "f57570d222b5"),
    "recurrent layers": (_recurrence, "fd4097d61fb4"),
    "Mamba-2": (_mamba, "b79642322d3e"),
    "sparse attention": (_sparse_attention, "cf15f5098eb8"),
    "encoders": (_encoder, "898c72918ecc"),
    "norms, activations and experts": (_rows, "dbf9a217906b"),
}


def digest(results: Iterable[Tensor]) -> str:
    """All NaNs count as one, since processors differ in their signs and payloads."""
    hashed = hashlib.sha256()
    for result in results:
        values = result.numpy()
        hashed.update(np.where(np.isnan(values), np.float32("nan"), values).tobytes())
    return hashed.hexdigest()[:12]


@cache
def failures(instruction_set: str, exact: bool) -> tuple[str, ...]:
    """The cases in which a back end gives other bits. It leaves the kernels with one thread."""
    kernels = CpuKernels(instruction_set, threads=1, exact=exact)
    return tuple(
        name
        for name, (case, expected) in CASES.items()
        if kernels.arithmetic == ONE_ARITHMETIC or name != "bfloat16 weights"
        if digest(case(kernels, Inputs(name))) != expected
    )
