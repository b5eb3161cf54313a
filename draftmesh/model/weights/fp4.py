"""4-bit floats in safetensors files: as GGUF's, but that a byte holds two neighbouring inputs."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh.model.weights.gguf_blocks import BLOCKS, nvfp4_scales
from draftmesh_kernels import Quantized
from draftmesh_kernels.formats import RUN, BitField

NVFP4_GROUP = 16
_NEIGHBOURS = (BitField("low", 4, 1),)


def mxfp4(exponents: Tensor, codes: Tensor, inputs: int) -> Quantized:
    """From bytes `[outputs, runs]` and `[outputs, runs, RUN / 2]`."""
    layout, split = BLOCKS["MXFP4"]
    tensors = split(torch.cat([exponents[..., None], codes], 2))
    layout = replace(layout, fields=_NEIGHBOURS)
    return Quantized(layout, inputs, {name: each.flatten(1) for name, each in tensors.items()})


def nvfp4(scale: Tensor, factors: Tensor, codes: Tensor) -> Quantized:
    """From the matrix's scale, an e4m3 factor for each group, and bytes `[outputs, inputs / 2]`."""
    inputs = 2 * codes.shape[1]
    padding = -inputs % RUN
    tensors = {
        "low": functional.pad(codes, (0, padding // 2)),
        "scales": nvfp4_scales(scale, len(codes), inputs + padding),
        "scale_factors": functional.pad(factors.view(torch.int8), (0, padding // NVFP4_GROUP)),
    }
    return Quantized(replace(BLOCKS["NVFP4"][0], fields=_NEIGHBOURS), inputs, tensors)
