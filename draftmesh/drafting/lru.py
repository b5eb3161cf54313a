from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LruTable(Generic[Value]):
    """Past `max_entries`, the entry that was written longest ago goes. It keeps keys as hashes."""

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[int, Value] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        return self._entries.get(hash(key))

    def put(self, key: Hashable, value: Value) -> None:
        self._entries[digest := hash(key)] = value
        self._entries.move_to_end(digest)
        if len(self._entries) > self._max_entries:
            self._entries.popitem(last=False)

    def get_or_create(self, key: Hashable, create: Callable[[], Value]) -> Value:
        if (value := self.get(key)) is None:
            value = create()
        self.put(key, value)
        return value
