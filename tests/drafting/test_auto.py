"""What `--drafter auto` takes, fetches and says. The Hub and its cache are the test's own."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import draftmesh
from draftmesh.config.drafters import HEAD_KINDS, Drafter
from draftmesh.drafting import auto
from draftmesh.drafting.auto import Auto, best_drafter, candidates
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.families import FAMILIES
from draftmesh.tools.cli.main import parse
from support import agreeing
from support.checkpoints import VOCAB_SIZE, edit_json, edit_weights
from support.dflash import write_head
from support.gguf_files import write_gguf
from support.hub import serving_hub
from support.meshes import eventually
from verifier_svc import auto as apart

LOOKUPS, PLENTY = ("suffix", "recycle"), 1 << 40
SMALL = {"weights": 1000, "model_types": ["llama"], "vocab_size": VOCAB_SIZE}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub
        for event in hub.held.values():
            event.set()
        wait_for_fetches()


@pytest.fixture
def pairs(monkeypatch):
    """A table for the generated models, whose drafters are no smaller than they are."""
    table = {"heads": {}, "siblings": {"acme/small": SMALL}}
    monkeypatch.setattr(candidates, "_pairs", lambda: table)
    monkeypatch.setattr(auto, "_MOST_SHARE", 2)
    return table


def wait_for_fetches():
    for thread in threading.enumerate():
        if thread.name == "fetch":
            thread.join()


def auto_for(model, *flags):
    options = parse(["serve", str(model), "--device=cpu", *flags])[1]
    return Auto(options, Checkpoint(str(model)))


def choice_for(model, *flags):
    chooser = auto_for(model, *flags)
    wait_for_fetches()
    return next(chooser.choices(PLENTY))


def test_the_table_names_only_what_we_can_load():
    table = candidates._pairs()
    for specs in table["heads"].values():
        assert all(Drafter.parse(spec).method in HEAD_KINDS for spec in specs)
    for small in table["siblings"].values():
        assert set(small["model_types"]) <= set(FAMILIES)


@pytest.mark.parametrize("added_tokens", [0, 2])
def test_a_large_member_of_a_family_gets_its_small_one_under_any_name(copy, added_tokens):
    def best(**config):
        edit_json(copy / "config.json", **config)
        found = best_drafter(Checkpoint(str(copy)))
        return found and str(found.drafter)

    assert best(vocab_size=49152 + added_tokens) is None
    large = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    assert best(**large) == "sibling:HuggingFaceTB/SmolLM2-135M-Instruct"
    assert best(vocab_size=32000) is None


@pytest.mark.parametrize(
    ("name", "trained_for"),
    [
        ("Qwen3-8B", "Qwen3-8B"),
        ("qwen3_8b-AWQ", "Qwen3-8B"),
        ("Meta-Llama-3.1-8B-Instruct", "Llama-3.1-8B-Instruct"),
        ("Qwen3-30B-A3B-Instruct-2507-FP8", "Qwen3-30B-A3B-Instruct-2507"),
        ("Qwen3.5-4B", "Qwen3.5-4B"),
        ("Qwen3-VL-8B", None),
        ("Qwen3-80B", None),
    ],
)
def test_a_head_is_known_by_the_models_name(copy, name, trained_for):
    found = best_drafter(Checkpoint(str(copy.rename(copy.with_name(name)))))
    assert (found and found.why) == (trained_for and f"a known head for {trained_for}")


def test_a_fine_tune_and_a_gguf_file_name_their_base(copy, tmp_path):
    def why(model):
        found = best_drafter(Checkpoint(str(model)))
        return found and found.why

    def add_base(writer):
        writer.add_base_model_repo_url(0, "https://huggingface.co/Qwen/Qwen3-14B")

    for card in ("---\nbase_model: [\n---\n", "no front matter", "---\n- a list\n---\n"):
        (copy / "README.md").write_text(card)
        assert why(copy) is None
    (copy / "README.md").write_text("---\nbase_model:\n- Qwen/Qwen3-4B\n---\nA fine-tune.\n---\n")
    assert why(copy) == "a known head for Qwen3-4B"
    write_gguf(copy, tmp_path / "Qwen3-8B.Q4_K_M.gguf")
    assert why(tmp_path / "Qwen3-8B.Q4_K_M.gguf") == "a known head for Qwen3-8B"
    write_gguf(copy, tmp_path / "sha256-0123", edit=add_base)
    assert why(tmp_path / "sha256-0123") == "a known head for Qwen3-14B"


def test_of_the_heads_beside_a_file_it_takes_the_models_narrowest(target, tmp_path):
    write_gguf(target, model := tmp_path / "Acme-2.5-7B-UD-Q4_K_XL.gguf")
    sizes = {"mtp-Acme-2.5-7B-BF16": 9, "mtp-Acme-2.5-7B-Q8_0": 5, "mtp-Acme-2.5-3B-Q4_0": 1}
    for name, size in (sizes | {"dflash-F16": 7}).items():
        (tmp_path / f"{name}.gguf").write_bytes(bytes(size))
    found = [each.path.stem for each in candidates.candidates_for(Checkpoint(str(model)))]
    assert found == ["mtp-Acme-2.5-7B-Q8_0", "dflash-F16", "mtp-Acme-2.5-7B-BF16"]


def test_the_order_is_own_layer_then_beside_then_the_table(trained, copy, pairs, caplog):
    assert choice_for(trained).drafters == (*LOOKUPS, "mtp")
    (broken := copy / "dflash-a").mkdir()
    head = write_head(copy.with_name("dflash-model"))
    choice = choice_for(copy)
    assert choice.drafters == (*LOOKUPS, f"dflash:{head}") and f"dflash:{broken}" in caplog.text
    assert choice.summary.startswith("drafting with dflash-model (which lies beside the model)")
    assert choice_for(copy, "--drafter=auto", "--drafter=ngram").drafters[2] == "ngram"
    assert choice_for(copy, "--drafter=auto", "--drafter=self").drafters == (*LOOKUPS, "self")
    assert choice_for(copy, "--drafter=suffix").drafters == ("suffix",)


def test_a_local_model_downloads_nothing_and_its_hint_fetches_the_drafter(
    hub, pairs, target, draft
):
    hub.folders["acme/small"] = draft
    choice = choice_for(target)
    assert choice.drafters == LOOKUPS and not hub.asked
    program, *arguments = shlex.split(choice.hint.partition("run: ")[2])
    command = [Path(sys.executable).with_name(program), *arguments]
    environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    hub.asked.clear()
    choice = choice_for(target)
    assert choice.drafters[2].startswith("sibling:/") and not choice.hint and not hub.asked
    for flag in ("--draft-tokens=0", "--tensor-parallel-size=2"):
        assert choice_for(target, flag).drafters == LOOKUPS
    assert next(auto_for(target).choices(free_memory=0)).drafters == LOOKUPS


def test_a_model_of_ollamas_asks_the_hub_nothing(hub, pairs, target, draft, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    write_gguf(target, tmp_path / "blobs/sha256-0123")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:0123"}
    manifest = tmp_path / "manifests/registry.ollama.ai/acme/private/1b"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": [layer]}))
    hub.folders["acme/small"] = draft
    assert "hf download acme/small" in choice_for("acme/private:1b").hint
    assert best_drafter(Checkpoint("acme/private:1b")).repository == "acme/small"
    assert not hub.asked


def test_a_model_from_the_hub_brings_the_first_head_that_fits_and_is_small(
    hub, pairs, target, tmp_path
):
    heads = {name: write_head(tmp_path / name) for name in ("other", "large", "right", "later")}
    edit_json(heads["other"] / "config.json", vocab_size=99_999)
    (heads["large"] / "more.safetensors").write_bytes(bytes(10**7))
    hub.folders = {"acme/model": target} | {f"acme/{name}": at for name, at in heads.items()}
    pairs["heads"]["model"] = [f"dflash:acme/{name}" for name in ("absent", *heads)]
    assert "acme--right" in choice_for("acme/model").drafters[2]
    weights = {name for *asked, name, file in hub.asked if file == "model.safetensors"}
    assert weights - {"acme/model"} == {"acme/right"}


def test_a_drafter_that_is_too_large_is_only_suggested(hub, pairs, target, draft):
    hub.folders = {"acme/model": target, "acme/small": draft}
    target = Checkpoint("acme/model")
    pairs["siblings"]["acme/small"] = SMALL | {"weights": target.config.weights_read(1) / 7}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "_MOST_SHARE", 0.01)
        choice = choice_for("acme/model")
    assert choice.drafters == LOOKUPS and "hf download acme/small" in choice.hint
    assert {repository for _, repository, _ in hub.asked} == {"acme/model"}


def test_a_small_gguf_file_beside_the_model_drafts_if_the_cache_has_none(pairs, target, tmp_path):
    for name in ("large-F16.gguf", "Small-F16.gguf"):
        write_gguf(target, tmp_path / name, "F16")
    choice = choice_for(tmp_path / "large-F16.gguf")
    assert (choice.drafters[2], choice.hint) == (f"sibling:{tmp_path}/Small-F16.gguf", "")


def test_a_head_in_a_gguf_files_repository_comes_with_it(hub, pairs, tmp_path):
    model, drafter = agreeing.dspark_gguf(tmp_path)
    (folder := tmp_path / "repository").mkdir()
    write_gguf(model, folder / "model-F32.gguf")
    Path(drafter.partition(":")[2]).rename(folder / "dspark-another-name-Q8_0.gguf")
    (folder / "mtp-model-Q4_0.gguf").write_text("damaged")
    hub.folders["acme/model"] = folder
    assert best_drafter(Checkpoint("acme/model:F32")).repository == "acme/model"
    assert re.fullmatch("dspark:/.*-name-Q8_0.gguf", choice_for("acme/model:F32").drafters[2])
    assert not list(tmp_path.glob("cache/**/mtp-*"))


def test_a_verifier_apart_chooses_alike_and_counts_its_pool(
    hub, pairs, target, draft, monkeypatch, caplog
):
    hub.folders = {"acme/model": target, "acme/small": draft}
    served = choice_for("acme/model")
    options = parse(["verifier", "acme/model", "--device=cpu"])[1]
    caplog.set_level("INFO")
    for pool_bytes, drafters in ((0, served.drafters), (PLENTY, LOOKUPS)):
        monkeypatch.setattr(apart, "_pool_bytes", lambda _, size=pool_bytes: size)
        assert apart.with_drafters_chosen(options, Checkpoint("acme/model")).drafter == drafters
    assert "acme--small" in served.drafters[2] and served.summary in caplog.text


def sources_of(client):
    answer = client.complete("Hello", max_tokens=24, temperature=0, draft_tokens=3, ignore_eos=True)
    return answer.answers[0].token_ids, answer.usage.speculation.accepted_by_source


def test_the_start_does_not_wait_for_a_download_and_its_drafts_come_later(hub, pairs, target):
    hub.folders = {"acme/model": target, "acme/small": target}
    hub.held["acme/small"] = arrival = threading.Event()
    with draftmesh.serve("acme/model") as client:
        plain, sources = sources_of(client)
        assert "model" not in sources
        arrival.set()
        eventually(lambda: sources_of(client)[1].get("model"))
        assert sources_of(client)[0] == plain


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_head_whose_weights_do_not_load_does_not_fail_the_start(copy, capfd, ranks):
    head = write_head(copy / "dflash-head")
    edit_weights(head, lambda tensors: tensors.pop("fc.weight"))
    with draftmesh.serve(copy, tensor_parallel_size=ranks) as client:
        assert len(sources_of(client)[0]) == 24
    assert "starting again without the head" in capfd.readouterr().err
