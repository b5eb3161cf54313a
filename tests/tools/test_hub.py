"""Models by name, from a stand-in for the Hub on loopback."""

from pathlib import Path

import numpy as np
import pytest
import torch

from draftmesh.config.images import ImageFlags
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher.model_plan import plan_model
from support import agreeing, models
from support.adapters import write_adapter
from support.checkpoints import edit_weights, write_checkpoint
from support.commands import fails_with, run
from support.gguf_files import write_gguf
from support.hub import serving_hub
from support.pictures import picture
from support.vision import write_mmproj, write_seeing


@pytest.fixture
def hub(monkeypatch, tmp_path):

    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TQDM_POSITION", "-1")  # shows the bars as a terminal would
    with serving_hub(monkeypatch, tmp_path / "home" / "hub") as hub:
        yield hub


def test_a_model_is_downloaded_with_progress_and_then_works_offline(hub, tmp_path, monkeypatch):
    hub.folders["acme/model"] = write_checkpoint(tmp_path / "model", shard_size="100KB")
    command = ["generate", "Hi", "--model=acme/model", "--max-tokens=8", "--temperature=0"]
    online = run(*command)
    assert online.returncode == 0, online.stderr
    assert "100%" in online.stderr
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = run(*command)
    assert (offline.returncode, offline.stdout) == (0, online.stdout)


def test_unknown_gated_and_gguf_models_are_explained(hub, tmp_path):
    fails_with("neither a folder nor a model.*check the name", "serve", "acme/absent")
    fails_with("is gated; accept its terms.*HF_TOKEN", "serve", "acme/gated")
    hub.folders["acme/model"] = folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model.Q8_0.gguf").touch()
    (folder / "model-Q4_K_M-00001-of-00002.gguf").touch()
    fails_with("choose one as acme/model:TYPE, where TYPE is Q4_K_M or Q8_0", "serve", "acme/model")


def test_a_gguf_file_is_downloaded_by_its_type_and_then_works_offline(
    hub, target, tmp_path, monkeypatch
):
    hub.folders["acme/model"] = folder = tmp_path / "model"
    folder.mkdir()
    write_gguf(target, folder / "model-F16.gguf", "F16", tensors_a_part=12)
    for other in ("model-BF16.gguf", "mmproj-model-F16.gguf", "mtp-model-F16.gguf"):
        (folder / other).write_text("not wanted")
    command = ["generate", "Hi", "--model=acme/model:f16", "--max-tokens=8", "--temperature=0"]
    online = run(*command)
    assert online.returncode == 0, online.stderr
    assert len(list(tmp_path.glob("home/**/snapshots/*/*.gguf"))) == 2
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = run(*command)
    assert (offline.returncode, offline.stdout) == (0, online.stdout)


def publish_with_mmproj(hub, tmp_path):
    seeing = write_seeing(tmp_path / "seeing", "smolvlm")
    hub.folders["acme/model"] = folder = tmp_path / "repository"
    folder.mkdir()
    write_mmproj(seeing, folder / "mmproj-model-F16.gguf")
    text = write_checkpoint(tmp_path / "text", max_position_embeddings=1024)
    write_gguf(text, folder / "model-Q8_0.gguf", "Q8_0")
    (folder / "mmproj-model-F32.gguf").write_text("not wanted")


def test_a_model_whose_image_encoder_cannot_be_downloaded_serves_text(hub, tmp_path, caplog):
    publish_with_mmproj(hub, tmp_path)
    hub.refused.add("mmproj-model-F16.gguf")
    plan = plan_model(parse(["serve", "acme/model:Q8_0", "--drafter=none"])[1])
    assert plan.footprint().vision
    plan.download()
    plan.choose_drafters()
    assert (plan.footprint().vision, plan.options.max_image_tokens) == (None, 0)
    assert models.load("acme/model:Q8_0", images=ImageFlags()).vision is None  # a verifier apart
    assert caplog.text.count("will read no images") == 2


@pytest.mark.slow
def test_an_image_encoder_is_downloaded_with_its_model(hub, tmp_path, monkeypatch):
    publish_with_mmproj(hub, tmp_path)
    picture().save(tmp_path / "a.png")
    command = ["generate", "Hi", "--model=acme/model:Q8_0", "--max-tokens=8", "--temperature=0"]
    online = run(*command, f"--image={tmp_path}/a.png")
    assert online.returncode == 0, online.stderr
    assert sorted(weights_downloaded(hub)) == ["mmproj-model-F16.gguf", "model-Q8_0.gguf"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = run(*command, f"--image={tmp_path}/a.png")
    assert (offline.returncode, offline.stdout) == (0, online.stdout), offline.stderr


@pytest.mark.slow
def test_a_head_in_the_models_repository_is_downloaded_by_its_type(hub, tmp_path, monkeypatch):
    model, drafter = agreeing.dspark_gguf(tmp_path)
    hub.folders["acme/model"] = folder = tmp_path / "repository"
    folder.mkdir()
    write_gguf(model, folder / "model-Q8_0.gguf", "Q8_0")
    Path(drafter.partition(":")[2]).rename(folder / "dspark-model-Q8_0.gguf")
    (folder / "dspark-model-BF16.gguf").write_text("not wanted")
    command = ["generate", "Hi", "--model=acme/model:Q8_0", "--max-tokens=8", "--temperature=0"]
    command += ["--drafter=dspark:acme/model:Q8_0", "--draft-tokens=3", "--draft-timeout=none"]
    online = run(*command)
    assert online.returncode == 0, online.stderr
    assert sorted(weights_downloaded(hub)) == ["dspark-model-Q8_0.gguf", "model-Q8_0.gguf"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = run(*command)
    assert (offline.returncode, offline.stdout) == (0, online.stdout), offline.stderr


def weights_downloaded(hub):
    return [name for name in hub.downloaded if name.endswith((".safetensors", ".gguf"))]


def test_a_model_is_inspected_or_refused_with_no_weights_downloaded(hub, copy, monkeypatch):
    monkeypatch.delenv("TQDM_POSITION")
    hub.folders["acme/model"] = copy
    assert run("inspect", "acme/model").stdout.startswith("acme/model can be served\n")
    edit_weights(copy, lambda tensors: tensors.update({"model.gate.weight": torch.ones(2)}))
    fails_with("has the tensor model.gate.weight", "serve", "acme/model", "--drafter=none")
    assert not weights_downloaded(hub)


def test_a_gguf_file_is_inspected_or_refused_from_its_header(hub, target, tmp_path):
    def lengthen(writer):
        writer.add_description("long " * 1_000_000)  # more than the first request brings
        writer.add_tensor("rope_freqs.weight", np.ones(8, "f4"))

    hub.folders["acme/model"] = folder = tmp_path / "model"
    folder.mkdir()
    write_gguf(target, folder / "m-Q8_0.gguf", "Q8_0", tensors_a_part=12, edit=lengthen)
    write_gguf(target, folder / "m-F32.gguf", edit=lambda w: w.add_tokenizer_pre("falcon"))
    assert "as gguf" in run("inspect", "acme/model:Q8_0").stdout
    fails_with("the pre-tokenizer falcon", "serve", "acme/model:F32")
    assert not weights_downloaded(hub)


@pytest.mark.slow
def test_an_adapter_is_downloaded_and_then_works_offline(hub, target, tmp_path, monkeypatch):
    hub.folders["acme/model"] = write_adapter(target, tmp_path / "adapter", spread=0.3)
    command = ["generate", "Hi", f"--model={target}", "--max-tokens=8", "--temperature=0"]
    command += ["--lora-modules=a=acme/model", "--drafter=none"]
    base = run(*command)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    adapted = run(*command, "--adapter=a")
    assert (base.returncode, adapted.returncode) == (0, 0), base.stderr + adapted.stderr
    assert adapted.stdout != base.stdout
