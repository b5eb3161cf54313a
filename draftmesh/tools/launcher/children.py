"""Starts the services' processes. Each waits for its options on its standard input."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from draftmesh.config.sources import child_environment

Child = subprocess.Popen[bytes]


class Children:
    def __init__(self) -> None:
        self._early: dict[str, Child] = {}  # by command

    def start_early(self, command: str) -> None:
        """So that the next of that command imports its modules while its options are worked out."""

        def start() -> None:
            self._early[command] = self.start(command)

        # Off the main thread, where a signal could unwind Popen and lose a child that has started.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(start).result()

    def start(self, command: str) -> Child:
        return self._early.pop(command, None) or subprocess.Popen(
            # -P: a folder named `gateway` in the user's directory must not be imported.
            [sys.executable, "-P", "-m", "draftmesh", command],
            env=child_environment(),
            stdin=subprocess.PIPE,  # closes when we die, however we do
            start_new_session=True,  # Ctrl-C comes to us alone, and we stop them in order
        )

    def early_bytes(self) -> int:
        """The memory that the early ones have taken so far."""
        size = 0
        for child in self._early.values():
            with suppress(psutil.Error):  # it has ended
                size += psutil.Process(child.pid).memory_full_info().uss
        return size

    def close(self) -> None:
        """Ends the early ones that no service has taken."""
        for child in self._early.values():
            child.kill()
            child.communicate()
