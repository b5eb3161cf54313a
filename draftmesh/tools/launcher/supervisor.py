"""Starts the services' processes, restarts those that end or hang, and stops them."""

import logging
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftmesh.config.options import ServiceOptions
from draftmesh.config.sources import hand_over
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.runtime import process
from draftmesh.runtime.transport.health import LIVENESS, is_serving, of_model
from draftmesh.runtime.transport.network import Network
from draftmesh.tools.launcher.children import Children
from draftmesh.tools.launcher.model_files import ModelFiles

log = logging.getLogger(__name__)

_STOP_SECONDS = 3
_PROBE_SECONDS, _START_PROBE_SECONDS = 1, 0.05
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5  # before a restart, in seconds
_STEADY_SECONDS = 30  # after a run this long, the delay starts over
_MAX_FAILED_STARTS = 8
_LEAST_START_SECONDS = 60


@dataclass(frozen=True)
class Service:
    name: str
    command: str
    options: ServiceOptions
    address: str  # where it answers health checks
    saving_seconds: float = 0  # that it may need at a stop
    files: Sequence[Path] = ()  # that decide answers, so it must not restart on other ones
    models: Sequence[str] = ()  # that it serves


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended with status {status}"


class Supervisor:
    def __init__(
        self, services: list[Service], hang_seconds: float, children: Children | None = None
    ) -> None:
        self._children = children or Children()
        self.services = {service.name: service for service in services}  # those to keep running
        self._saving_seconds = {service.name: service.saving_seconds for service in services}
        self._files = {service.name: ModelFiles(service.files) for service in services}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.starting: set[str] = set()  # have not answered yet, so silence is no hang
        self.failure: DraftmeshError | None = None  # set once no model can be served
        self._models = {model for service in services for model in service.models}  # not given up
        self._hang_seconds = hang_seconds
        self._lock = threading.Lock()  # so that nothing starts once it has been stopped

    def start(self) -> None:
        """Returns when all are ready. Until then, one that ends is an error."""
        started = time.monotonic()
        # Off the main thread, where a signal could unwind Popen and lose a child that has started.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._spawn_all).result()
        for service in self.services.values():
            with Network().channel(service.address) as channel:
                # A worker answers for any name as it does for none.
                checks = ["", *map(of_model, service.models)]
                while not all(is_serving(channel, check) for check in checks):
                    self._require_running()
                    time.sleep(_START_PROBE_SECONDS)
            self._files[service.name].require_unchanged()
            self.starting.remove(service.name)
        self._start_seconds = _LEAST_START_SECONDS + 10 * (time.monotonic() - started)
        for service in self.services.values():
            threading.Thread(target=self._supervise, args=(service,), daemon=True).start()

    def drain(self, name: str, seconds: float) -> None:
        """Lets a service finish its work and end."""
        with self._lock:
            self.services.pop(name, None)
        self.processes[name].terminate()
        with suppress(subprocess.TimeoutExpired):
            self.processes[name].wait(seconds)

    def stop(self) -> None:
        """Last started first, so that no service sees one that it depends on go away."""
        with self._lock:
            self.services, services = {}, self.services
        for name, child in reversed(self.processes.items()):
            child.send_signal(signal.SIGCONT)
            if name in self.starting and name in services and services[name].command == "verifier":
                child.terminate()  # it reads nothing until its imports are done
            with suppress(subprocess.TimeoutExpired, ValueError):  # ValueError: already reaped
                child.communicate(b"\n", timeout=_STOP_SECONDS + self._saving_seconds[name])
            child.kill()
            child.wait()

    def _spawn_all(self) -> None:
        with self._lock:
            for service in self.services.values():
                self._spawn(service)

    def _spawn(self, service: Service) -> None:
        self.starting.add(service.name)
        self.processes[service.name] = child = self._children.start(service.command)
        assert child.stdin
        with suppress(BrokenPipeError):  # it has ended, which its status shows
            child.stdin.write(hand_over(service.options))
            child.stdin.flush()

    def _require_running(self) -> None:
        for name, child in self.processes.items():
            if (status := child.poll()) == process.REPORTED:
                raise AlreadyReported
            if status is not None:
                raise DraftmeshError(
                    f"the {name} {_describe_exit(status)}; fix that and start again"
                )

    def _supervise(self, service: Service) -> None:
        try:
            self._restart_when_it_ends(service)
        except (DraftmeshError, OSError) as error:  # OSError: no process could be started
            log.warning("giving up on the %s: %s", service.name, error)
            self.processes[service.name].kill()
            with self._lock:
                self._models.difference_update(service.models)
                if not self._models:
                    self.failure = DraftmeshError(f"cannot restart the {service.name}: {error}")

    def _restart_when_it_ends(self, service: Service) -> None:
        name, delay, failed_starts = service.name, _FIRST_DELAY, 0
        while True:
            child, started = self.processes[name], time.monotonic()
            ending = self._watch(child, service)
            if name not in self.services:
                return
            failed_starts = failed_starts + 1 if name in self.starting else 0
            if failed_starts == _MAX_FAILED_STARTS:
                raise DraftmeshError(f"it no longer starts, and last {ending}")
            if time.monotonic() - started > _STEADY_SECONDS:
                delay = _FIRST_DELAY
            log.warning("the %s %s; restarting it in %.1f s", name, ending, delay)
            time.sleep(delay)
            delay = min(_LONGEST_DELAY, 2 * delay)
            with self._lock:
                if name not in self.services:
                    return
                child.communicate()
                self._files[name].require_unchanged()
                self._spawn(service)

    def _watch(self, child: "subprocess.Popen[bytes]", service: Service) -> str:
        """Waits for the child to exit, killing it if it hangs. Returns how it ended."""
        silence = 0.0
        with Network().channel(service.address) as channel:
            while child.poll() is None:
                asked = time.monotonic()
                is_live = is_serving(channel, LIVENESS)
                if service.name in self.starting:  # it may be reading them now
                    self._files[service.name].require_unchanged()
                if is_live:
                    self.starting.discard(service.name)
                    silence = 0
                starting = service.name in self.starting
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_START_PROBE_SECONDS if starting else _PROBE_SECONDS)
                # Capped, so that a pause of the supervisor does not count as the child's silence.
                silence += min(time.monotonic() - asked, _PROBE_SECONDS + 1)
                limit = self._start_seconds if starting else self._hang_seconds
                if silence > limit + _PROBE_SECONDS + 1:
                    child.kill()
                    child.wait()
                    return "hung"
        return _describe_exit(child.returncode)
