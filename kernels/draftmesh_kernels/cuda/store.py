"""Rotates and writes the cache, in Triton.

FlashInfer's kernels for this take 16-bit activations, and cannot skip a graph's padding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda.fused import store_both
from draftmesh_kernels.cuda.rounding import result_and_copy
from draftmesh_kernels.interface import FP8_MAX, CacheShape

_HEADS = 16  # a program
_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _narrow(x, cache):
    """Rounds to e4m3 by hand, since Triton has that type only from compute capability 8.9."""
    if cache.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x), _FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        # To nearest even at 3 bits of mantissa, and from an exponent bias of 127 to one of 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2**14, float32 has the spacing of e4m3's subnormals.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        x = sign | tl.where(size < 0.015625, subnormal, normal)
    return x.to(cache.dtype.element_ty)


@triton.jit
def e4m3(codes):
    """From int32 to float32. Shifted, the bits are a float16 of 1/256 of the value."""
    bits = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def rope_and_store_kernel(
    cache,
    places,
    qkv,
    rotations,
    queries,
    rounded,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    half: tl.constexpr,
    to_values: tl.constexpr,
    tile: tl.constexpr,
    columns: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * tile + tl.arange(0, tile)[:, None]
    column = tl.arange(0, columns)[None, :]
    exists = (head < heads + 2 * kv_heads) & (column < half)
    is_query = (head < heads) & exists
    is_value = head >= heads + kv_heads

    source = qkv + (row * (heads + 2 * kv_heads) + head) * 2 * half + column
    a = tl.load(source, exists, 0.0)
    b = tl.load(source + half, exists, 0.0)
    cos = tl.load(rotations + row * 2 * half + column, column < half, 0.0)
    sin = tl.load(rotations + row * 2 * half + half + column, column < half, 0.0)
    first = tl.where(is_value, a, a * cos - b * sin)
    second = tl.where(is_value, b, b * cos + a * sin)

    query = (row * heads + head) * 2 * half + column
    store_both(queries, rounded, query, first, is_query)
    store_both(queries, rounded, query + half, second, is_query)

    place = tl.load(places + row)
    within = (head - heads) * 2 * half + tl.where(is_value, to_values - kv_heads * 2 * half, 0)
    kept = exists & (head >= heads) & (place >= 0)
    tl.store(cache + place + within + column, _narrow(first, cache), kept)
    tl.store(cache + place + within + half + column, _narrow(second, cache), kept)


@triton.jit
def store_latents_kernel(cache, places, keys, size: tl.constexpr, tile: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, tile)
    place = tl.load(places + row)
    key = tl.load(keys + row * size + column, column < size, 0.0)
    tl.store(cache + place + column, _narrow(key, cache), (column < size) & (place >= 0))


def rope_and_store(
    layer: Tensor, places: Tensor, qkv: Tensor, rotations: Tensor, shape: CacheShape
) -> Tensor:
    """`layer` is `[block, keys or values, slot, kv head, head_dim]`."""
    queries, rounded = result_and_copy(qkv, len(qkv), shape.heads * shape.head_dim)
    grid = (len(qkv), triton.cdiv(shape.heads + 2 * shape.kv_heads, _HEADS))
    with torch.cuda.device(qkv.get_device()):
        rope_and_store_kernel[grid](
            untyped(layer),
            places,
            qkv.contiguous(),
            rotations.contiguous(),
            queries,
            rounded,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            half=shape.head_dim // 2,
            to_values=layer.stride(1),
            tile=_HEADS,
            columns=triton.next_power_of_2(shape.head_dim // 2),
        )
    return queries


def store_latents(layer: Tensor, places: Tensor, keys: Tensor) -> None:
    rows, size = keys.shape
    with torch.cuda.device(keys.get_device()):
        store_latents_kernel[(rows,)](
            untyped(layer),
            places,
            keys.contiguous(),
            size=size,
            tile=triton.next_power_of_2(size),
        )


def untyped(layer: Tensor) -> Tensor:
    """As a kernel takes it: fp8 as bytes."""
    return layer.view(torch.uint8) if layer.dtype.itemsize == 1 else layer
