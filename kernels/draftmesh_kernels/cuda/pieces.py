"""Attention outside the pool and its merge, for MLA's chunked prefill. Both work in bfloat16."""

import math

from torch import Tensor

from draftmesh_kernels.interface import Partial

_LN_2 = math.log(2)  # FlashInfer's log-sum-exp is base 2


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool) -> Partial:
    from flashinfer import single_prefill_with_kv_cache

    out, lse = single_prefill_with_kv_cache(
        *(x.bfloat16().contiguous() for x in (queries, keys, values)),
        causal=causal,
        sm_scale=scale,
        backend="fa2",
        return_lse=True,
    )
    return out.float(), lse * _LN_2


def merge(first: Partial, second: Partial) -> Partial:
    from flashinfer import merge_state

    rows, heads, size = first[0].shape
    # A row's heads share a block of at most 1,024 threads, which 128 heads would overflow.
    together = math.gcd(heads, 16)
    states: list[Tensor] = []
    for out, lse in (first, second):
        states.append(out.bfloat16().contiguous().view(-1, together, size))
        states.append((lse / _LN_2).contiguous().view(-1, together))
    out, lse = merge_state(*states)
    return out.view(rows, heads, size).float(), lse.view(rows, heads) * _LN_2
