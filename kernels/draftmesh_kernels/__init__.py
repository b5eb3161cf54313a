"""The operations that models are written against, and the back ends that provide them."""

import logging

import torch

from draftmesh_kernels import self_check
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
    MambaWeights,
    Matrix,
    Move,
    Others,
    Partial,
    Recurrence,
    Routing,
    Span,
    SparseAttention,
    Stack,
    StateCache,
    StateShape,
)
from draftmesh_kernels.reference import ReferenceKernels
from draftmesh_kernels.reference_cache import rotate

# Part of a model's fingerprint, so that builds that disagree never share blocks or answers. Raise
# it with any change to a logit's bits or a block's bytes, here or in the model's layers.
ARITHMETIC_VERSION = 2

log = logging.getLogger(__name__)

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
    "MambaWeights",
    "Matrix",
    "Move",
    "Others",
    "Partial",
    "Quantized",
    "Recurrence",
    "Routing",
    "SelfCheckError",
    "Span",
    "SparseAttention",
    "Stack",
    "StateCache",
    "StateShape",
    "Weight",
    "available",
    "load",
    "rotate",
]


class SelfCheckError(RuntimeError):
    """A back end does not give the recorded bits."""


def available() -> list[str]:
    """The back ends that this machine's processor can run, best first."""
    return [*instruction_sets(), "reference"]


def load(
    name: str, threads: int, gpu: int | None = None, graphs: bool = True, exact: bool | None = None
) -> Kernels:
    """Returns a back end from `available()`, "auto", or for a GPU "cuda" or "reference".

    The thread count and the GPU hold for the whole process. By default only a CPU is `exact`.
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
    exact = exact is not False
    return CpuKernels(_proven(name, exact), threads, exact=exact)


def _proven(name: str, exact: bool) -> str:
    """That instruction set, or for "auto" the best, which must have passed its self-check."""
    *better, last = instruction_sets() if name == "auto" else [name]
    for candidate in better:
        if not (fault := _fault(candidate, exact)):
            return candidate
        log.warning("%s, so they are passed over", fault)
    if fault := _fault(last, exact):
        raise SelfCheckError(f"{fault}; use other --kernels, or build them with another compiler")
    return last


def _fault(name: str, exact: bool) -> str | None:
    failed = "; ".join(self_check.failures(name, exact))
    return f"the {name} kernels fail their self-check ({failed})" if failed else None
