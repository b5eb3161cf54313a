"""The memory that weights pass through on their way to the kernels."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from draftmesh.runtime import host

_TRIM_BYTES = 128 << 20


class Staging:
    """Each matrix reuses the last one's buffers: fresh pages take longer to get than to fill."""

    def __init__(self) -> None:
        self._buffers = defaultdict[Hashable, Tensor](lambda: torch.empty(0, dtype=torch.uint8))
        self._untrimmed = 0

    def expect(self, size_bytes: int) -> None:
        """Now and then gives back the copies that earlier matrices were made from."""
        self._untrimmed += size_bytes
        if self._untrimmed > _TRIM_BYTES:
            host.return_freed_memory()
            self._untrimmed = 0

    def joined(
        self, parts: Sequence[Tensor], slot: Hashable, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The parts' rows in one contiguous tensor, which lasts until the slot is next used."""
        first, dtype, sizes = parts[0], dtype or parts[0].dtype, [len(part) for part in parts]
        if len(parts) == 1 and first.dtype == dtype and first.is_contiguous():
            return first
        size = sum(part.numel() for part in parts) * dtype.itemsize
        whole = self._buffers[slot].resize_(size).view(dtype).view(sum(sizes), *first.shape[1:])
        for rows, part in zip(torch.split(whole, sizes), parts, strict=True):
            rows.copy_(part)
        return whole
