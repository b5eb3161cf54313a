import asyncio

from draftmesh.v1.verifier_pb2 import Update
from gateway.errors import RequestError

Step = tuple[int, Update, dict[str, int]]  # the sequence's id; the ns of each stage


class Steps:
    """The queue of verifier updates that one request has not read yet.

    It is bounded by max_tokens steps a sequence, so a slow client needs no back-pressure.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unread: list[Step | RequestError] = []
        self._ready = self._loop.create_future()
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def put(self, step: Step | RequestError) -> None:
        self._unread.append(step)
        ends = isinstance(step, RequestError) or step[1].finish_reason
        if ends or self._loop.time() >= self._due:
            self._release()
        elif not self._timer:
            self._timer = self._loop.call_at(self._due, self._release)

    async def take(self, then_pause: float) -> list[Step | RequestError]:
        """Takes all unread steps. The next are batched for `then_pause` s, unless one ends."""
        await self._ready
        if self._timer:
            self._timer.cancel()
        steps, self._unread, self._ready = self._unread, [], self._loop.create_future()
        self._due, self._timer = self._loop.time() + then_pause, None
        return steps

    def _release(self) -> None:
        if not self._ready.done():
            self._ready.set_result(None)
