"""The operations that models are written against, and the back ends that provide them."""

import torch

from draftmesh_kernels.cpu import CpuKernels, instruction_sets
from draftmesh_kernels.filters import Filter
from draftmesh_kernels.formats import Quantized, Weight
from draftmesh_kernels.interface import (
    FP8_MAX,
    NO_ADAPTER,
    Attention,
    CacheShape,
    DeltaNetWeights,
    Kernels,
    KVCache,
    Matrix,
    Move,
    Others,
    Partial,
    Recurrence,
    Routing,
    Span,
    Stack,
    StateCache,
    StateShape,
)
from draftmesh_kernels.reference import ReferenceKernels
from draftmesh_kernels.reference_cache import rotate

# Part of a model's fingerprint, so that builds that disagree never share blocks or answers. Raise
# it with any change to a logit's bits or a block's bytes, here or in the model's layers.
ARITHMETIC_VERSION = 1

__all__ = [
    "ARITHMETIC_VERSION",
    "FP8_MAX",
    "NO_ADAPTER",
    "Attention",
    "CacheShape",
    "DeltaNetWeights",
    "Filter",
    "KVCache",
    "Kernels",
    "Matrix",
    "Move",
    "Others",
    "Partial",
    "Quantized",
    "Recurrence",
    "Routing",
    "Span",
    "Stack",
    "StateCache",
    "StateShape",
    "Weight",
    "available",
    "load",
    "rotate",
]


def available() -> list[str]:
    """The back ends that this machine's processor can run, best first."""
    return [*instruction_sets(), "reference"]


def load(
    name: str, threads: int, gpu: int | None = None, graphs: bool = True, exact: bool = False
) -> Kernels:
    """Returns a back end from `available()`, or for a GPU "cuda" or "reference".

    The thread count and the GPU hold for the whole process. The C++ kernels are always `exact`.
    """
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    if name == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels(device)
    torch.set_num_threads(1)  # torch's idle threads would spin against ours
    if name == "cuda":
        from draftmesh_kernels.cuda import CudaKernels
        from draftmesh_kernels.cuda.exact import ExactKernels

        return (ExactKernels if exact else CudaKernels)(device, graphs)
    return CpuKernels(name, threads)
