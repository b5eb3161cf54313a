import asyncio
from collections import deque

from draftmesh.v1.verifier_pb2 import Update
from gateway.errors import RequestError

Step = tuple[int, Update, dict[str, int]]  # the sequence's id; the ns of each stage
_MAX_TAKEN = 256  # so that a slow reader's backlog does not hold the event loop


class Steps:
    """The queue of verifier updates that one request has not read yet.

    It is bounded by max_tokens steps a sequence, so a slow client needs no back-pressure.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unread: deque[Step | RequestError] = deque()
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
        """Takes unread steps. The next are batched for `then_pause` s, unless one ends."""
        await self._ready
        if len(self._unread) > _MAX_TAKEN:
            await asyncio.sleep(0)
            return [self._unread.popleft() for _ in range(_MAX_TAKEN)]
        if self._timer:
            self._timer.cancel()
        steps, self._ready = list(self._unread), self._loop.create_future()
        self._unread.clear()
        self._due, self._timer = self._loop.time() + then_pause, None
        return steps

    def _release(self) -> None:
        if not self._ready.done():
            self._ready.set_result(None)
