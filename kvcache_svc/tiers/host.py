from collections import OrderedDict

from kvcache_svc.memory import Bytes


class HostStore:
    """A Store in this process's memory, for pools on GPUs."""

    name = "host"

    def __init__(self, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity = capacity_bytes
        self._blocks: OrderedDict[bytes, Bytes] = OrderedDict()  # least recently used first

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def get(self, key: bytes, size_bytes: int) -> Bytes | None:
        data = self._blocks.get(key)
        return data if data is not None and len(data) == size_bytes else None

    def put(self, key: bytes, data: Bytes) -> bool:
        if len(data) > self._capacity:
            return False
        self.used_bytes -= len(self._blocks.pop(key, ()))
        while self.used_bytes + len(data) > self._capacity:
            self.used_bytes -= len(self._blocks.popitem(last=False)[1])
        self._blocks[key] = data
        self.used_bytes += len(data)
        return True

    def touch(self, key: bytes) -> bool:
        if found := key in self._blocks:
            self._blocks.move_to_end(key)
        return found
