"""A random matrix in each format that the kernels are given."""

import torch

from draftmesh.model.weights.gguf_blocks import BLOCKS
from draftmesh.model.weights.quantized import _grouped
from draftmesh_kernels import Quantized
from draftmesh_kernels.formats import BlockFp8, Floats
from draftmesh_kernels.quantize import quantize
from support.gguf_files import random_weight

KINDS = [*BLOCKS, "int4", "int8", "fp8", "awq", "gptq8", "reordered", "float16"]
KINDS += ["bfloat16", "float32"]


def any_weight(kind, outputs, inputs):
    floats = torch.randn(outputs, inputs) / 8
    if kind in BLOCKS:
        return random_weight(kind, outputs, inputs)[0]
    if kind in ("int4", "int8"):
        return quantize(floats, kind)
    if kind == "float16":
        return Quantized(Floats(), inputs, {"values": floats.half()})
    if kind in ("bfloat16", "float32"):
        return floats.to(getattr(torch, kind))
    if kind == "fp8":
        values = (floats * 400).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.rand(outputs, -(-inputs // 128)) / 400
        return Quantized(BlockFp8(128), inputs, {"values": values, "scales": scales})
    bits, group = {"awq": (4, 64), "gptq8": (8, 128), "reordered": (4, 80)}[kind]
    group_of = (torch.randperm(inputs) if kind == "reordered" else torch.arange(inputs)) // group
    scales = (torch.rand(outputs, -(-inputs // group)) / (1 << bits)).half()
    zeros = torch.tensor(128) if bits == 8 else torch.randint(16, scales.shape)
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    return _grouped(codes, bits, scales, zeros, group_of)
