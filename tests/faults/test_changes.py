"""A change of weights holds on every replica and gateway, and through their crashes."""

import shutil
import signal
from functools import partial

import grpc
import pytest

from draftmesh import Client
from support.adapters import write_adapter
from support.changes import KEY, Admin, answers_during, fresh_start, given
from support.checkpoints import edit_weights
from support.commands import free_port, started
from support.hybrids import write_hybrid
from support.meshes import eventually, start_mesh
from support.scraping import scrape
from support.versions import write_version

PROMPT = list(range(3, 43))
ASK = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
FLAGS = [f"--admin-key={KEY}", "--threads=1"]


@pytest.fixture(scope="module")
def versions(target, tmp_path_factory):
    return [write_version(target, tmp_path_factory.mktemp("step"), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def replicas(target):
    flags = ["--verifiers=2", "--prefill=1", "--min-prefill-tokens=8", "--drafter=suffix"]
    with start_mesh(target, *FLAGS, *flags, transport="grpc") as mesh:
        yield mesh


def answer(client, **settings):
    return given(client.generate(PROMPT, timeout=120, **ASK | settings))


def serves(client):
    try:
        return bool(client.model_info())
    except grpc.RpcError:
        return False


def wait_for_replicas(url, count=3):
    eventually(lambda: scrape(url)("draftmesh_ready_replicas") == count, 120)


def kill(mesh, *names):
    """Returns once their successors have been started."""
    killed = {name: mesh.processes[name] for name in names}
    for process in killed.values():
        process.kill()
    eventually(lambda: all(mesh.processes[name] is not killed[name] for name in names))


def test_a_gateway_that_was_not_asked_mixes_and_loses_nothing(replicas, target, versions):
    ours, port, http_port = (
        replicas.local.supervisor.services["gateway"].options,
        free_port(),
        free_port(),
    )
    flags = [f"--verifier-address={each}" for each in ours.verifier_address]
    flags += [f"--prefill-address={ours.prefill_address[0]}", "--min-prefill-tokens=8"]
    flags += [f"--port={port}", f"--http-port={http_port}", "--no-enable-prefix-caching"]
    admin, url = Admin(replicas.local.url), f"http://127.0.0.1:{http_port}"
    with started("gateway", target, *flags), Client(f"127.0.0.1:{port}") as other:
        eventually(lambda: serves(other), 120)
        wait_for_replicas(url)
        updates = [partial(admin.update, each) for each in versions]
        answers = answers_during(lambda: answer(other), updates)
        whole = [fresh_start(each, PROMPT, ASK) for each in (target, *versions)]
        assert set(whole[1:]) <= answers <= set(whole)
        wait_for_replicas(url)
        assert scrape(url)("draftmesh_handoffs_total", outcome="done")
        assert scrape(url)("draftmesh_handoffs_total", outcome="failed") == 0


def test_a_verifier_that_is_lost_during_a_change_leaves_all_as_it_was(replicas, versions):
    admin = Admin(replicas.local.url)
    admin.update(versions[0])
    replicas.processes["verifier2"].send_signal(signal.SIGSTOP)
    assert "was lost" in admin.refusal("/update_weights", 503, weight_dir=str(versions[1]))
    assert answer(replicas.client) == fresh_start(versions[0], PROMPT, ASK)
    admin.update(versions[2])  # which the frozen one misses
    replicas.processes["verifier2"].send_signal(signal.SIGCONT)
    wait_for_replicas(replicas.local.url)
    replicas.retire("verifier")
    assert answer(replicas.client) == fresh_start(versions[2], PROMPT, ASK)


def test_a_change_outlasts_restarts(target, versions, tmp_path, capfd):
    """The trainer writes over the folder that the mesh was started on."""
    model, adapter = shutil.copytree(target, tmp_path / "model"), tmp_path / "adapter"
    write_adapter(target, adapter)
    flags = ["--drafter=none", f"--lora-modules=gone={adapter}", "--served-model-name=tiny"]
    with start_mesh(model, *FLAGS, *flags) as mesh:
        admin, client = Admin(mesh.local.url), mesh.client
        admin.update(write_version(versions[0], model, seed=9))
        admin.update(latest := shutil.copytree(versions[1], tmp_path / "latest"))
        admin.load("a", adapter)
        admin.unload("gone")
        kill(mesh, "verifier", "gateway")
        eventually(lambda: serves(client), 120)
        assert list(client.model_info().adapters) == ["a"]
        for name in ("", "a"):
            assert answer(client, model=name) == fresh_start(latest, PROMPT, ASK, name, a=adapter)

        shutil.rmtree(latest)
        kill(mesh, "verifier")
        eventually(lambda: "lacks the current weights" in capfd.readouterr().err, 120)
        admin.refusal("/v1/completions", 503, model="a", prompt="Hi")
        admin.update(versions[2])
        assert answer(client, model="a") == fresh_start(versions[2], PROMPT, ASK, "a", a=adapter)


def test_two_ranks_change_together_and_keep_an_mtp_layer_that_the_trainer_dropped(tmp_path):
    first = write_hybrid(tmp_path / "first")
    new = write_version(first, tmp_path / "new", seed=1)
    edit_weights(new, lambda held: [held.pop(name) for name in [*held] if name.startswith("mtp.")])
    flags = [
        "--tensor-parallel-size=2",
        "--drafter=mtp",
        "--draft-tokens=2",
        "--draft-timeout=none",
    ]
    with start_mesh(first, *FLAGS, *flags) as mesh:
        admin, verifier = Admin(mesh.local.url), mesh.processes["verifier"]
        admin.refusal("/update_weights", weight_dir=str(tmp_path / "missing"))
        admin.refusal("/load_lora_adapter", lora_name="a", lora_path=str(new))
        assert answer(mesh.client) == fresh_start(first, PROMPT, ASK)
        admin.update(new)
        admin.load("a", adapter := write_adapter(new, tmp_path / "a", target_modules=["down_proj"]))
        for name in ("", "a"):
            assert answer(mesh.client, model=name) == fresh_start(new, PROMPT, ASK, name, a=adapter)
        assert mesh.ask(PROMPT, **ASK).speculation.drafted_by_source["mtp"]
        assert mesh.processes["verifier"] is verifier
