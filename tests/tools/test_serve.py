import json
import os
import re
import signal
import subprocess
import threading
from contextlib import contextmanager
from urllib.request import urlopen

import psutil
import pytest

from draftmesh.config.options import ServeOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.folders import owned_folder
from draftmesh.tools.launcher import LocalMesh
from support.commands import marked, run, started
from support.meshes import eventually

SERVICES = ["drafter", "gateway", "kvcache", "verifier"]


@contextmanager
def serving(target, shm):
    (shm / "draftmesh.0123abcd").mkdir()  # as a mesh leaves it when all its processes are killed
    with started("serve", target, "--drafter=ngram", f"--shm-dir={shm}") as serve:
        line = serve.stderr.readline()
        serve.address, serve.url = re.search(r" on (\S+) \(gRPC\) and (\S+),", line).groups()
        assert line.endswith(f" {urlopen(serve.url).url}\n") and line.endswith("/dashboard\n")
        children = psutil.Process(serve.pid).children()
        serve.services = {
            re.search(r"draftmesh (\w+)", " ".join(c.cmdline()))[1]: c for c in children
        }
        yield serve
        eventually(lambda: not marked(serve.mark))
        assert not list(shm.iterdir())


def test_serve_runs_four_processes_for_generate_and_bench_until_ctrl_c(target, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    prompts.write_text("one\ntwo\nthree\n")
    with serving(target, tmp_path_factory.mktemp("shm")) as serve:
        assert sorted(serve.services) == SERVICES
        with_torch = [
            name
            for name, process in serve.services.items()
            if psutil.LINUX and any("libtorch" in m.path for m in process.memory_maps())
        ]
        assert with_torch == ["verifier"] * psutil.LINUX

        common = ["--target", serve.address, "--max-tokens=12", "--temperature=0"]
        answer = run("generate", "Hello", *common)
        assert answer.stdout.strip()
        assert re.match(r"12 tokens, [\d.]+ tokens/s, [\d.]+ tokens per step", answer.stderr)
        bench = run("bench", f"--prompts={prompts}", "--concurrency=2", "--json", *common)
        summary = json.loads(bench.stdout)
        assert summary["requests"] == 3
        assert 3 <= summary["completion_tokens"] <= 36

        serve.services["verifier"].suspend()  # so that a request is open at Ctrl-C
        open_request = urlopen(f"{serve.url}/v1/completions", b'{"prompt": "a", "stream": true}')
        assert open_request.status == 200
        os.killpg(serve.pid, signal.SIGINT)
        assert serve.wait(30) == 130
        assert serve.stderr.read() == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_leaves_nothing(target, tmp_path, number):
    with started("serve", target, "--drafter=ngram", f"--shm-dir={tmp_path}") as serve:
        eventually(lambda: len(marked(serve.mark)) == 5)
        serve.send_signal(number)
        assert serve.stderr.read() == ""
    eventually(lambda: not marked(serve.mark))
    assert not list(tmp_path.iterdir())


@pytest.fixture
def interruptible():
    """A shell's background job starts with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_a_signal_as_a_service_is_spawned_does_not_lose_it(target, monkeypatch, interruptible):
    children, spawn = [], subprocess.Popen

    def interrupted(*arguments, **options):
        children.append(spawn(*arguments, **options))
        if len(children) == len(SERVICES):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    options = ServeOptions(model=str(target), port=0, http_port=0, drafter=("ngram",))
    with pytest.raises(KeyboardInterrupt), LocalMesh(options):
        pass
    assert [child.returncode is not None for child in children] == [True] * len(SERVICES)


def test_the_verifier_starts_before_the_checks_and_ends_if_they_fail(tmp_path, monkeypatch):
    children, spawn = [], subprocess.Popen

    def noted(*arguments, **options):
        children.append(spawn(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", noted)
    options = ServeOptions(model=str(tmp_path), port=0, http_port=0)
    with pytest.raises(DraftmeshError, match=r"config\.json"), LocalMesh(options):
        pass
    assert [(each.args[-1], each.returncode) for each in children] == [
        ("verifier", -signal.SIGKILL)
    ]


def test_a_folder_whose_owner_was_killed_is_removed_and_no_other(tmp_path):
    (tmp_path / "draftmesh.0123abcd/pool").mkdir(parents=True)
    (tmp_path / "draftmesh.git").mkdir()
    with (
        owned_folder(str(tmp_path), "draftmesh.", "0" * 8) as live,
        owned_folder(str(tmp_path), "draftmesh.", "1" * 8) as next_,
    ):
        assert set(tmp_path.iterdir()) == {live, next_, tmp_path / "draftmesh.git"}


def test_a_service_that_dies_is_reported_and_restarted(target, tmp_path):
    with serving(target, tmp_path) as serve:
        serve.services["verifier"].kill()
        assert re.search("the verifier was killed.*restarting it", serve.stderr.readline())
        eventually(lambda: run("generate", "Hello", "--target", serve.address).returncode == 0, 60)
        serve.kill()
