from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Table(Generic[Value]):
    """A mapping of fixed size: an entry replaces whichever had its slot."""

    def __init__(self, slots: int) -> None:
        self._slots: list[tuple[int, Value] | None] = [None] * slots

    def get(self, key: Hashable) -> Value | None:
        digest = hash(key)
        entry = self._slots[digest % len(self._slots)]
        return entry[1] if entry and entry[0] == digest else None

    def put(self, key: Hashable, value: Value) -> None:
        digest = hash(key)
        self._slots[digest % len(self._slots)] = (digest, value)
