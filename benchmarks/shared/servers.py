"""Servers in processes of their own, and the one HTTP client that times them all."""

import re
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.shared.turns import Run
from draftmesh import Client, DraftmeshError
from draftmesh.tools.bench.http_client import HttpClient

HOST = "127.0.0.1"
DRAFTMESH = (sys.executable, "-m", "draftmesh")
untimed = httpx2.Client(trust_env=False, timeout=60)  # for health, metrics and tokenizing


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def failure(program, log):
    lines = log.read_text(errors="replace").strip().splitlines() or ["no output"]
    return DraftmeshError(f"{program} failed ({lines[-1]}); see {log}")


def _is_healthy(port):
    with suppress(httpx2.TransportError):
        return untimed.get(f"http://{HOST}:{port}/health").is_success
    return False


@contextmanager
def running(command, log, http_port=None):
    """Given a port, it first waits for the server to be healthy there."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        while http_port and not _is_healthy(http_port):
            if process.poll() is not None:
                raise failure(command[0], log)
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait()


def totals(url, metric, label=""):
    """A Prometheus metric's sums, by the values of a label."""
    sums = defaultdict(float)
    for family in text_string_to_metric_families(untimed.get(f"{url}/metrics").text):
        for sample in (sample for sample in family.samples if sample.name == metric):
            sums[sample.labels.get(label, "")] += sample.value
    return sums


def services():
    """The processes of the one mesh that `draftmesh.serve` runs, by their commands."""
    commands = {child: " ".join(child.cmdline()) for child in psutil.Process().children()}
    found = {child: re.search(r"-m draftmesh (\w+)", line) for child, line in commands.items()}
    return {match[1]: child for child, match in found.items() if match}


class Server:
    """Any server of OpenAI's API."""

    def __init__(self, url, **fields):
        self.url, self._fields = url, {"temperature": 0} | fields
        self._client = HttpClient(f"{self.url}/v1", None, None)
        self._model = self._client.first_model()

    def complete(self, prompt, max_tokens, **fields):
        """Greedy, unless the fields say otherwise."""
        fields = self._fields | fields
        measured = self._client.measure(prompt, self._model, max_tokens=max_tokens, **fields)
        if (read := measured.usage.prompt_tokens) != len(prompt):
            raise DraftmeshError(f"{self.url} read {read} tokens of a prompt of {len(prompt)}")
        return Run.of(measured)

    answer = complete

    def warm_up(self):
        self.complete(list(range(100, 108)), 8, ignore_eos=True)


class Mesh(Server):
    def __init__(self, port, client):
        super().__init__(f"http://{HOST}:{port}", return_token_ids=True)
        self.client = client  # over gRPC


@contextmanager
def mesh_process(command, log):
    """Runs a command such as `draftmesh serve MODEL` on free ports, as a user would."""
    port, http_port = free_port(), free_port()
    command = [*command, "--host", HOST, "--port", port, "--http-port", http_port]
    with running(command, log, http_port), Client(f"{HOST}:{port}") as client:
        yield Mesh(http_port, client)


def tokenized(client, conversations):
    chat = client.model_info().has_chat_template
    return [client.tokenize(conversation.to_send(chat)) for conversation in conversations]
