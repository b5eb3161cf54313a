"""What FlashInfer can run. Each function returns why it cannot, or None."""

import importlib
import os
import shutil
import sysconfig
from importlib.util import find_spec

import torch
from torch import Tensor

from draftmesh_kernels.cuda.tables import token_unit
from draftmesh_kernels.interface import CacheShape

RELEASE = "0.7.6"  # `tables.packed_mask` depends on it; pyproject.toml names it too
OLDEST_GENERATION = 8  # of compute capability: the first with bfloat16
HEAD_SIZES = (64, 128, 256)
PAGED_HEAD_SIZES = (*HEAD_SIZES, 512)
LATENT, ROTARY = 512, 64


def missing(generation: int) -> str | None:
    if generation < OLDEST_GENERATION:
        return f"this GPU's compute capability is below {OLDEST_GENERATION}.0"
    advice = 'run `pip install ".[cuda]"` in draftmesh\'s folder'
    try:
        version = importlib.import_module("flashinfer").__version__
    except Exception as error:  # it loads native libraries, which fail in many ways
        return f"FlashInfer cannot be imported ({error}); {advice}"
    if version.split(".")[:3] != RELEASE.split("."):
        return f"FlashInfer is {version}, not {RELEASE}; {advice}"
    if not _can_compile() and not find_spec("flashinfer_jit_cache"):
        return "FlashInfer finds no nvcc; install the CUDA toolkit, or flashinfer-jit-cache"
    return None


def _can_compile() -> bool:
    if not shutil.which("ninja"):  # it comes with FlashInfer, whose environment may not be active
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return any(map(shutil.which, places))


def cache_obstacle(memory: Tensor, shape: CacheShape, generation: int) -> str | None:
    fp8 = shape.dtype == torch.float8_e4m3fn
    if shape.dtype != torch.bfloat16 and not fp8:
        return f"FlashInfer takes a cache of bfloat16 or fp8, not {shape.dtype}"
    if shape.latent:
        sizes = (shape.latent, shape.head_dim - shape.latent)
        if sizes != (LATENT, ROTARY):
            return (
                f"FlashInfer's MLA takes a latent and rotary key of {LATENT, ROTARY}, not {sizes}"
            )
        if 128 % shape.heads:  # it refuses causal batches in which a row straddles two tiles
            return f"FlashInfer's MLA takes a number of heads that divides 128, not {shape.heads}"
        if fp8 and generation != 9:
            return "FlashInfer's MLA takes an fp8 cache only on GPUs of compute capability 9"
    elif shape.head_dim not in PAGED_HEAD_SIZES:
        return f"FlashInfer takes head sizes {PAGED_HEAD_SIZES}, not {shape.head_dim}"
    stride = memory.stride(0) // shape.dtype.itemsize
    if memory.data_ptr() % 16 or memory.stride(0) % 16:
        return "FlashInfer takes blocks that are aligned to 16 bytes"
    pages = len(memory) * (stride // token_unit(stride, shape) if shape.first_slot else 1)
    if stride >= 2**32 or pages >= 2**31:
        return "the pool is too large for FlashInfer's 32-bit strides and page numbers"
    return None


def piece_obstacle(key_size: int, value_size: int) -> str | None:
    if (key_size, value_size) == (192, 128) or key_size == value_size in HEAD_SIZES:
        return None
    return f"FlashInfer does not take keys of size {key_size} with values of size {value_size}"
