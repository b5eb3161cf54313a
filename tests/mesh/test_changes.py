"""Weights and adapters that change while a mesh runs."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import httpx2
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.changes import (
    KEY,
    Admin,
    answers_during,
    fresh_start,
    given,
    open_answers,
    open_requests,
)
from support.checkpoints import edit_json, edit_weights, write_checkpoint, write_tokenizer
from support.meshes import eventually, start_mesh
from support.versions import write_version

PROMPT = list(range(3, 43))  # over two blocks, which the old weights must not lend to the new
ASK = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
LONG = ASK | {"max_tokens": 60}


@pytest.fixture(scope="module")
def versions(target, tmp_path_factory):
    return [target, *(write_version(target, tmp_path_factory.mktemp("step"), n) for n in (1, 2))]


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    return [write_adapter(target, tmp_path_factory.mktemp("adapter"), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def running(target):
    flags = ["--served-model-name=tiny", "--threads=1", "--heartbeat-timeout=10m"]
    with start_mesh(target, f"--admin-key={KEY}", *flags) as mesh:
        yield mesh


@pytest.fixture
def admin(running, target):
    """Leaves the mesh as it started."""
    admin = Admin(running.local.url)
    yield admin
    admin.post("/resume")
    for name in running.client.model_info().adapters:
        admin.unload(name)
    admin.update(target)
    running.audit()


def answer(mesh, **settings):
    return given(mesh.generate(PROMPT, **ASK | settings))


def test_only_the_admin_key_changes_anything(running, versions):
    routes = ("/pause", "/resume", "/update_weights", "/load_lora_adapter")
    for path in (*routes, "/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        url, body = running.local.url + path, {"weight_dir": str(versions[1])}
        assert httpx2.post(url, json=body).status_code == 401
        assert httpx2.post(url, json=body, headers={"x-api-key": "other"}).status_code == 403
    assert answer(running) == fresh_start(versions[0], PROMPT, ASK)


def test_new_weights_answer_as_a_fresh_start_does(running, admin, versions, tmp_path):
    """prime-rl writes only the weights, and its markers."""
    assert answer(running) == fresh_start(versions[0], PROMPT, ASK)
    shutil.copy(versions[1] / "model.safetensors", tmp_path)
    (tmp_path / "STABLE").touch()
    for folder, same in ((tmp_path, versions[1]), (versions[2], versions[2])):
        paused = admin.post("/pause", params={"mode": "keep", "clear_cache": "false"})
        assert paused.json() == {"status": "paused"}
        assert admin.update(folder).json() == {"status": "ok"}
        assert admin.post("/resume").json() == {"status": "resumed"}
        assert answer(running) == fresh_start(same, PROMPT, ASK)
    shutil.copy(versions[0] / "model.safetensors", tmp_path)
    admin.update(tmp_path)
    assert answer(running) == fresh_start(versions[0], PROMPT, ASK)


def test_a_pause_lets_running_answers_end_and_holds_new_ones(running, admin, versions):
    verifier = running.processes["verifier"]
    with ThreadPoolExecutor() as threads:
        verifier.send_signal(signal.SIGSTOP)
        try:
            old = threads.submit(answer, running)
            eventually(lambda: open_answers(running) == 1)
            pausing = threads.submit(admin.post, "/pause")
            eventually(admin.is_paused)
            new = threads.submit(answer, running)
            eventually(lambda: open_requests(running) == 2)
            assert not pausing.done()
        finally:
            verifier.send_signal(signal.SIGCONT)
        pausing.result()
        assert old.result() == fresh_start(versions[0], PROMPT, ASK)
        admin.update(versions[1])
        assert not new.done()
        admin.post("/resume")
        assert new.result() == fresh_start(versions[1], PROMPT, ASK)


def test_a_held_request_gives_up_its_place_when_its_client_leaves(running, admin):
    admin.post("/pause")
    eventually(lambda: open_requests(running) == 0)
    with closing(HTTPConnection(admin.url.removeprefix("http://"))) as client:
        client.request("POST", "/v1/completions", '{"prompt": "Hi"}')
        eventually(lambda: open_requests(running) == 1)
    eventually(lambda: open_requests(running) == 0)


def test_a_pause_may_abort_running_answers(running, admin):
    verifier, body = running.processes["verifier"], {"prompt": "Hi", "stream": True}
    verifier.send_signal(signal.SIGSTOP)
    try:
        with httpx2.stream("POST", f"{admin.url}/v1/completions", json=body) as stream:
            admin.post("/pause?mode=abort")
            assert b"aborted by a pause" in stream.read()
    finally:
        verifier.send_signal(signal.SIGCONT)


def test_with_no_pause_no_answer_is_mixed_or_lost(running, admin, versions):
    updates = [partial(admin.update, each) for each in versions[::-1]]
    whole = {fresh_start(each, PROMPT, ASK) for each in versions}
    assert answers_during(lambda: answer(running), updates) == whole


def _truncate(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


def _resize(folder):
    write_checkpoint(folder, intermediate_size=96)


def _resize_weights(folder):
    _resize(folder)
    (folder / "config.json").unlink()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (_truncate, "is damaged"),
        (_resize, "its config differs in layers"),
        (_resize_weights, "gate_proj.weight is [96, 64], not [104, 64]"),
        (lambda f: edit_json(f / "config.json", rms_norm_eps=0.1), "its config differs"),
        (lambda f: write_tokenizer(f, "other words make other tokens"), "another vocabulary"),
        (lambda f: edit_weights(f, lambda t: t.pop("model.norm.weight")), "norm.weight is missing"),
        (lambda f: edit_weights(f, lambda t: t["model.norm.weight"].fill_(torch.nan)), "NaN"),
    ],
)
def test_a_bad_folder_leaves_the_old_weights_serving(running, versions, tmp_path, spoil, cause):
    spoil(folder := shutil.copytree(versions[1], tmp_path / "new"))
    verifier = running.processes["verifier"]
    assert cause in Admin(running.local.url).refusal("/update_weights", weight_dir=str(folder))
    assert answer(running) == fresh_start(versions[0], PROMPT, ASK)
    assert running.processes["verifier"] is verifier


def _as_prime_rl_writes(adapter, folder):
    weights = shutil.copytree(adapter, folder) / "adapter_model.safetensors"
    tensors = load_file(adapter / weights.name).items()
    save_file({name.removeprefix("base_model.model."): each for name, each in tensors}, weights)
    return folder


def test_adapters_come_and_go(running, admin, versions, adapters, tmp_path):
    a, b, changed = adapters
    assert admin.load("a", shutil.copytree(a, tmp_path / "a")).text.startswith("Success")
    shutil.rmtree(tmp_path / "a")  # it is not read again
    admin.load("b", b)
    assert [each.id for each in running.openai().models.list()] == ["tiny", "a", "b"]
    for name in ("a", "b", ""):
        assert answer(running, model=name) == fresh_start(versions[0], PROMPT, ASK, name, a=a, b=b)
    again = {"lora_name": "b", "lora_path": str(_as_prime_rl_writes(changed, tmp_path / "b"))}
    assert "already been loaded" in admin.refusal("/v1/load_lora_adapter", **again)
    assert admin.post("/load_lora_adapter", json=again).json() == {"status": "ok"}
    admin.update(versions[1])
    for name in ("a", "b"):
        expected = fresh_start(versions[1], PROMPT, ASK, name, a=a, b=changed)
        assert answer(running, model=name) == expected
    admin.unload("a")
    assert answer(running, model="b") == expected
    assert "only 'tiny', 'b'" in admin.refusal("/v1/completions", 404, model="a", prompt="Hi")
    assert "no adapter 'a'" in admin.refusal("/v1/unload_lora_adapter", 404, lora_name="a")
    admin.refusal("/load_lora_adapter", 404, lora_name="c", lora_path=str(tmp_path / "a"))
    for name, path, cause in [
        ("tiny", a, "a model's name"),
        ("x y", a, "no space"),
        ("c", versions[0], "has no adapter_config.json"),
    ]:
        assert cause in admin.refusal("/load_lora_adapter", lora_name=name, lora_path=str(path))


def test_an_answer_keeps_its_adapter_while_others_change(running, admin, versions, adapters):
    """`a` comes before `b` in the verifier's order, so each change renumbers `b`."""
    a, b, changed = adapters
    admin.load("b", b)
    changes = [lambda: admin.load("a", a), lambda: admin.unload("a")]
    changes.append(lambda: admin.load("b", changed, load_inplace=True))
    whole = {fresh_start(versions[0], PROMPT, LONG, "b", b=each) for each in (b, changed)}
    assert answers_during(lambda: answer(running, model="b", **LONG), changes) == whole


def test_an_adapter_in_use_is_unloaded_once_its_answers_end(running, admin, versions, adapters):
    admin.load("a", adapters[0])
    stream = running.generate(PROMPT, model="a", **LONG)
    first = next(stream)
    admin.unload("a")
    assert given([first, *stream]) == fresh_start(versions[0], PROMPT, LONG, "a", a=adapters[0])
