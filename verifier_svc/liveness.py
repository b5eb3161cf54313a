import time
from collections.abc import Callable


class Liveness:
    """What other threads may know of the engine, for heartbeats and health checks."""

    def __init__(
        self,
        progress: Callable[[], int],
        stall_seconds: float,
        terminated: Callable[[], float | None],
    ) -> None:
        """`progress` counts something that grows many times in even the longest step."""
        self.stall_seconds = stall_seconds
        self.working = False  # set by the engine
        self.terminated = terminated  # when SIGTERM came
        self._progress = progress
        self._seen = (0, time.monotonic())

    def stalled(self) -> bool:
        count, now = self._progress(), time.monotonic()
        if count != self._seen[0] or not self.working:
            self._seen = (count, now)
        return now - self._seen[1] > self.stall_seconds
