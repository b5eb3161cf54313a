"""The pools on this host that a transfer can copy from directly."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1.common_pb2 import PoolId
from kvcache_svc.device_memory import DeviceMemory
from kvcache_svc.memory import Memory
from kvcache_svc.pool import Pool
from kvcache_svc.shared_memory import is_served, map_neighbour


class OutOfReach(Exception):
    pass


class Neighbours:
    """Caches mappings of other pools, because mapping is slow."""

    def __init__(self, own: Iterable[Pool]) -> None:
        self._own = {pool.file.path: pool for pool in own}
        self._mapped: dict[tuple[Path, tuple[str, ...], tuple[bytes, ...]], Memory[Any]] = {}

    def prune(self) -> None:
        """Unmaps dead services' pools, whose memory their replacements need."""
        for key in list(self._mapped):
            if not is_served(key[0]):
                del self._mapped[key]

    def map(self, lent: pb.DescribeLeaseResponse, lender: PoolId, pool: Pool) -> Memory[Any]:
        """The lender's memory, as `pool` can copy from it."""
        path = Path(lent.path)
        if bool(lent.handles) != bool(pool.devices):
            raise OutOfReach("only one of the pools is on a GPU")
        if (own := self._own.get(path)) and own.memory and [*own.memory.handles] == lent.handles[:]:
            return own.memory  # a process cannot open its own handles
        key = (path, pool.devices, tuple(lent.handles))
        if (memory := self._mapped.get(key)) is None:
            memory = self._mapped[key] = _open(lent, lender, pool)
        return memory


def _open(lent: pb.DescribeLeaseResponse, lender: PoolId, pool: Pool) -> Memory[Any]:
    try:
        if not isinstance(pool.memory, DeviceMemory):
            return map_neighbour(Path(lent.path), lender)
        if is_served(Path(lent.path)):  # a handle means nothing on another host
            return pool.memory.open_peer(lent.handles, lent.size_bytes, lent.namespaces)
    except DraftmeshError as error:
        raise OutOfReach(error) from None
    except (OSError, ValueError):
        pass
    raise OutOfReach("the two services share no memory")
