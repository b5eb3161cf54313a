"""Holds back new answers while a model is paused, or while their weights are being replaced."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, KeysView
from contextlib import contextmanager


class Gate:
    def __init__(self) -> None:
        self.paused = False
        self.replacing: set[str] = set()  # fingerprints that some verifier is about to drop
        self._users = Counter[str]()
        self._news = asyncio.Event()

    @property
    def in_use(self) -> KeysView[str]:
        """The fingerprints on which answers run, or are being opened."""
        return self._users.keys()

    def is_open(self, fingerprint: str | None) -> bool:
        return not self.paused and fingerprint not in self.replacing

    def enter(self, fingerprint: str) -> None:
        self._users[fingerprint] += 1

    def leave(self, fingerprint: str) -> None:
        self._users[fingerprint] -= 1
        if not self._users[fingerprint]:
            del self._users[fingerprint]
            self.notify()

    @contextmanager
    def using(self, fingerprint: str) -> Iterator[None]:
        self.enter(fingerprint)
        try:
            yield
        finally:
            self.leave(fingerprint)

    async def pause(self) -> None:
        """Returns once the running answers have ended, or the pause has."""
        self.paused = True
        await self.until(lambda: not (self.paused and self.in_use))

    def resume(self) -> None:
        self.paused = False
        self.notify()

    def notify(self) -> None:
        """Has all who wait test their conditions again."""
        self._news.set()
        self._news = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._news.wait()
