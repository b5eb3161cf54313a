import time
from collections.abc import Callable


class Liveness:
    """The engine's state as heartbeat and health-check threads read it."""

    def __init__(
        self,
        progress: Callable[[], int],
        stall_seconds: float,
        terminated: Callable[[], float | None],
    ) -> None:
        """`progress` is a counter that advances within a step, so a long step is not a stall."""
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
