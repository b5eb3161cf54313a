"""FlashInfer's paged attention, as one interface: plan on the host, then run each layer.

Its FA2 kernels serve prefill, decoding and verifying alike. Each `plan` argument is on the side,
host or device, where FlashInfer can use it without waiting.
"""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftmesh_kernels.cuda import tables
from draftmesh_kernels.cuda.spans import needs_mask

_SCHEDULE_BYTES = 256 << 10  # ample for a graph's batch; FlashInfer would take 8 MiB, thrice
_WIDEST_WINDOW = 1 << 30

# For one shape, a uniform query length would choose a kernel that has its own rules for masks.
os.environ["FLASHINFER_DISABLE_EAGLE_VERIFY_FP8KV_SM90"] = "1"


def pinned(array: NDArray[np.int32]) -> Tensor:
    """torch does not reuse this memory until the copies that it queued from it have run."""
    source = torch.from_numpy(array)
    return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)


class _KnownPages(Tensor):
    """MLA's `plan` asks for the least and the greatest page, which would wait for the device.

    This answers with the pool's first and last, and is otherwise a plain tensor.
    """

    last: int

    @classmethod
    def of(cls, pages: Tensor, last: int) -> Tensor:
        known = pages.as_subclass(cls)
        known.last = last
        return known

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.aminmax:
            return torch.tensor(0), torch.tensor(args[0].last)
        with torch._C.DisableTorchFunctionSubclass():
            plain = [x.as_subclass(Tensor) if isinstance(x, cls) else x for x in args]
            result = func(*plain, **kwargs or {})
        return cls.of(result, args[0].last) if func is Tensor.__getitem__ else result


@dataclass(frozen=True)
class Fixed:
    """For a graph: its spans and the rows of each, and the buffers that `plan` fills in place."""

    batch: int
    width: int
    pages: Tensor
    mask: Tensor | None

    def integers(self, extra: int = 0) -> Tensor:
        return self.pages.new_zeros(self.batch + extra)


class HeadsWrapper:
    """Ordinary attention. A wrapper for a graph reads masks always or never."""

    def __init__(self, paging: tables.Paging, workspace: Tensor, fixed: Fixed | None) -> None:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper

        self._paging, self._fixed = paging, fixed
        if fixed is None:
            self._wrapper = Wrapper(workspace, kv_layout="NHD", backend="fa2")
            return
        self._wrapper = Wrapper(
            workspace,
            kv_layout="NHD",
            backend="fa2",
            use_cuda_graph=True,
            qo_indptr_buf=fixed.integers(1),
            paged_kv_indptr_buf=fixed.integers(1),
            paged_kv_indices_buf=fixed.pages,
            paged_kv_last_page_len_buf=fixed.integers(),
            custom_mask_buf=fixed.mask,
            mask_indptr_buf=None if fixed.mask is None else fixed.integers(1),
        )
        self._wrapper.reset_workspace_buffer(workspace, workspace.new_empty(_SCHEDULE_BYTES))

    def plan(self, table: tables.Table, window: int | None) -> None:
        shape, fixed, mask = self._paging.shape, self._fixed, None
        if fixed.mask is not None if fixed else any(map(needs_mask, table.spans)):
            mask = table.packed_mask(window, fixed.mask if fixed else None)
            # The mask has the window, by depth. One that hides nothing spares a second compile.
            window = window and _WIDEST_WINDOW
        self._wrapper.plan(
            qo_indptr=pinned(table.row_starts),
            paged_kv_indptr=pinned(table.page_starts),
            paged_kv_indices=table.pages,
            paged_kv_last_page_len=pinned((table.lengths - 1) % self._paging.size + 1),
            num_qo_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            head_dim_qk=shape.head_dim,
            page_size=self._paging.size,
            packed_custom_mask=mask,
            causal=mask is None,
            sm_scale=1.0,
            window_left=-1 if window is None else window - 1,
            q_data_type=torch.bfloat16,
            kv_data_type=shape.dtype,
            uniform_q_len=fixed.width if fixed else None,
        )

    def run(self, queries: Tensor, pages: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        """`pages` is a layer's `[pages, keys or values, page size, kv_heads, head_dim]`."""
        out, cache = torch.empty_like(queries), (pages[:, 0], pages[:, 1])
        if sinks is None:
            self._wrapper.run(queries, cache, q_scale=scale, out=out)
            return out
        # This wrapper's kernels take no sinks. The log-sum-exp, in base 2, gives their share.
        _, lse = self._wrapper.run(queries, cache, q_scale=scale, out=out, return_lse=True)
        return out.mul_(torch.sigmoid(lse * math.log(2) - sinks)[..., None])


class LatentWrapper:
    """Absorbed MLA, which takes no mask, window or sinks."""

    def __init__(self, paging: tables.Paging, workspace: Tensor, fixed: Fixed | None) -> None:
        from flashinfer.mla import BatchMLAPagedAttentionWrapper as Wrapper

        self._paging, self._planned = paging, torch.cuda.Event()  # type: ignore[no-untyped-call]
        if fixed is None:
            self._wrapper = Wrapper(workspace, backend="fa2")
            return
        self._wrapper = Wrapper(
            workspace,
            backend="fa2",
            use_cuda_graph=True,
            qo_indptr=fixed.integers(1),
            kv_indptr=fixed.integers(1),
            kv_indices=fixed.pages,
            kv_len_arr=fixed.integers(),
        )

    def plan(self, table: tables.Table, window: int | None) -> None:
        from flashinfer.mla import MLAPlanMetadata

        if any(map(needs_mask, table.spans)):
            raise ValueError("MLA on a GPU verifies chains, not trees")
        shape = self._paging.shape
        # Unlike the other wrapper, it reuses one pinned buffer whose last copy may still be queued.
        self._planned.synchronize()
        self._wrapper.plan(
            metadata=MLAPlanMetadata.csr(
                qo_indptr=pinned(table.row_starts),
                kv_indptr=pinned(table.page_starts),
                kv_indices=_KnownPages.of(table.pages, self._paging.count - 1),
                kv_len_arr=pinned(table.lengths),
            ),
            num_heads=shape.heads,
            head_dim_ckv=shape.latent,
            head_dim_kpe=shape.head_dim - shape.latent,
            page_size=self._paging.size,
            causal=True,
            sm_scale=1.0,
            q_data_type=torch.bfloat16,
            kv_data_type=shape.dtype,
        )
        self._planned.record()

    def run(self, queries: Tensor, pages: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        assert scale == 1, "a plan fixes the scale"
        out = queries.new_empty(*queries.shape[:2], self._paging.shape.latent)
        unit = 1.0 if pages.dtype.itemsize == 1 else None
        self._wrapper.run(
            query=queries, kv_cache=pages[:, 0, :, 0], out=out, ckv_scale=unit, kpe_scale=unit
        )
        return out
