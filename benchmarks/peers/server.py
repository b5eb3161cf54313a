"""A server's process, and the one HTTP client that times every server."""

import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families
from turns import Run

from draftmesh.errors import DraftmeshError
from draftmesh.tools.bench.http_client import HttpClient

HOST = "127.0.0.1"
untimed = httpx2.Client(trust_env=False, timeout=60)  # for health, metrics and tokenizing


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def failure(program: object, log: Path) -> DraftmeshError:
    lines = log.read_text(errors="replace").strip().splitlines() or ["no output"]
    return DraftmeshError(f"{program} failed ({lines[-1]}); see {log}")


@contextmanager
def running(command: list[object], log: Path, ready: Callable[[], bool]) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        while not ready():
            if process.poll() is not None:
                raise failure(command[0], log)
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait()


class Server:
    def __init__(self, port: int) -> None:
        self.url = f"http://{HOST}:{port}"
        self._client = HttpClient(f"{self.url}/v1", None, None)
        self._model = self._client.first_model()

    def complete(self, prompt: list[int], max_tokens: int, **fields: Any) -> Run:
        """Greedy, unless the fields say otherwise."""
        fields = {"temperature": 0, "max_tokens": max_tokens} | fields
        measured = self._client.measure(prompt, self._model, **fields)
        if (read := measured.usage.prompt_tokens) != len(prompt):
            raise DraftmeshError(f"{self.url} read {read} tokens of a prompt of {len(prompt)}")
        return Run(
            answer=measured.token_ids or measured.text,
            first_seconds=measured.first - measured.sent,
            decoded=measured.usage.completion_tokens - 1,
            decode_seconds=measured.last - measured.first,
            steps=max(0, measured.usage.speculation.steps - 1),
        )

    def warm_up(self) -> None:
        self.complete(list(range(1000, 1008)), 8, ignore_eos=True)

    def totals(self, metric: str, label: str = "") -> defaultdict[str, float]:
        """A Prometheus metric's sums, by the values of a label."""
        text, totals = untimed.get(f"{self.url}/metrics").text, defaultdict[str, float](float)
        for family in text_string_to_metric_families(text):
            for sample in (sample for sample in family.samples if sample.name == metric):
                totals[sample.labels.get(label, "")] += sample.value
        return totals
