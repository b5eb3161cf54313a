"""Saves the launch that would round a matrix's or attention's input to bfloat16.

A kernel whose result is such an input writes it twice: in float32, as the interface asks, and
rounded. The copy lasts as long as the result's memory, so that views of the result have it too.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_copies = WeakKeyDictionary[torch.UntypedStorage, Tensor]()


def result_and_copy(like: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    """For a kernel to fill. Nothing may change the result afterwards."""
    result = like.new_empty(shape, dtype=torch.float32)
    copy = _copies[result.untyped_storage()] = like.new_empty(shape, dtype=torch.bfloat16)
    return result, copy


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`."""
    copy = _copies.get(x.untyped_storage())
    if copy is None or copy.dtype != dtype:
        return x.to(dtype)
    return copy.as_strided(x.shape, x.stride(), x.storage_offset())
