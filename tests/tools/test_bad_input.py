"""Each gets one line with the cause and the remedy, and leaves nothing behind."""

import socket

import pytest
import torch

from support.checkpoints import edit_json, edit_weights
from support.commands import fails_with, free_port


@pytest.fixture(autouse=True)
def shm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("shm")  # short enough for sockets
    monkeypatch.setenv("DRAFTMESH_SHM_DIR", str(folder))
    yield
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("flag", "pattern"),
    [
        ("--kv-cache-memory-bytes=100TiB", "too little memory.*is free; use a smaller"),
        ("--kv-cache-memory-bytes=1KiB", "too little memory for the KV cache.*; raise"),
        ("--max-model-len=257", "context of 256 tokens; set --max-model-len"),
        ("--drafter=eagle", "--drafter is 'eagle'; expected auto, none, ngram, model:MODEL, mtp"),
        ("--drafter=mtp", "has no MTP layer; train one with"),
        ("--tensor-parallel-size=3", "3 ranks cannot share .*; set .* to one of 1, 2, 4"),
        ("--chat-template={model}.jinja", "cannot read {model}.jinja .*; check the path"),
        ("--chat-template=/dev/null", "--chat-template is empty; give a Jinja file"),
        ("--chat-template= ", "--chat-template is empty; give a Jinja file"),
        ("--colour", "unrecognized arguments: --colour; see"),
    ],
)
def test_a_bad_flag(target, flag, pattern):
    fails_with(pattern, "serve", target, flag)


def test_a_folder_too_long_for_sockets(target, tmp_path):
    (long := tmp_path / ("x" * 100)).mkdir()
    fails_with("--shm-dir is too long.*; give a shorter", "serve", target, f"--shm-dir={long}")
    assert not list(long.iterdir())


def test_an_unknown_architecture(copy):
    edit_json(copy / "config.json", architectures=["Two\nLines"])
    fails_with("architecture Two Lines; use a Llama", "serve", copy)


def test_a_model_too_big_for_the_memory(copy):
    edit_json(copy / "config.json", hidden_size=2**20, intermediate_size=2**22)
    fails_with("too little memory: the weights need .* GiB", "serve", copy)


def test_a_draft_model_with_no_tokenizer(target, copy):
    (copy / "tokenizer.json").unlink()
    fails_with("has no tokenizer.json", "serve", target, f"--drafter=model:{copy}")


def test_damage_that_only_the_verifier_can_see(copy):
    edit_weights(copy, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    fails_with("weights of .* are damaged.*; download", "serve", copy)


def test_a_port_in_use(target):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        for command in ("serve", "gateway"):
            for flag in ("--port", "--http-port"):
                fails_with(f"{port}.*in use.*; choose another", command, target, f"{flag}={port}")


def test_a_prompt_too_long(target):
    fails_with("prompt is too long.*256.*; shorten it", "generate", "x" * 300, "--model", target)


def test_shared_memory_smaller_than_the_pool():
    fails_with("shared memory and .* has .*; enlarge it", "kvcache", "--pool=target=4000TiB")


def test_no_mesh_at_the_target():
    fails_with("is the mesh running", "generate", "Hi", f"--target=127.0.0.1:{free_port()}")


def test_a_flag_for_a_mesh_that_is_not_started():
    target = f"--target=127.0.0.1:{free_port()}"
    fails_with(
        "--drafter is for a mesh that this command starts",
        "generate",
        "Hi",
        target,
        "--drafter=none",
    )


def test_text_that_is_not_utf8_and_a_home_that_does_not_exist():
    fails_with("PROMPT is .*; expected text in UTF-8", "generate", "caf\udce9", "--model=absent")
    fails_with("there is no folder", "serve", "~nobody-has-this-name/model")
