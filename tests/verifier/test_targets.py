"""The kinds of folder that new weights come in."""

from unittest import mock

import pytest
import torch
import transformers

from draftmesh.config.options import LoraModule, VerifierOptions
from draftmesh.drafting.cost_model import CostModel
from draftmesh.model.ranks import RankGroup
from support.adapters import write_adapter
from support.checkpoints import edit_json
from support.gguf_files import write_gguf
from support.versions import write_version
from verifier_svc.changes import weights_hello
from verifier_svc.proposers import Context, create_proposers
from verifier_svc.targets import Targets


@pytest.fixture
def start(monkeypatch):
    def start(model, **flags):
        options = VerifierOptions(model=str(model), threads=1, **{"drafter": ("none",)} | flags)
        targets = Targets(options, RankGroup(), None)
        pool = torch.zeros(2, targets.current.block_bytes, dtype=torch.uint8)
        monkeypatch.setattr("verifier_svc.target.map_slice", lambda _: pool)
        targets.current.map([None])
        return targets

    return start


def test_a_gguf_file_follows_another(start, target, tmp_path):
    first = write_gguf(target, tmp_path / "first.gguf")
    new = write_gguf(write_version(target, tmp_path / "new", 1), tmp_path / "new.gguf")
    staged, _ = (targets := start(first)).stage(str(new), [])
    assert targets.current.fingerprint != staged.fingerprint == start(new).current.fingerprint


def test_shards_with_no_config_and_float32_weights_are_taken(start, target, tmp_path):
    new = write_version(target, tmp_path / "new", 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(new)
    model.save_pretrained(shards := tmp_path / "shards", max_shard_size="50KB")
    (shards / "config.json").unlink()
    fresh, targets = start(new).current, start(target)
    assert targets.stage(str(shards), [])[0].fingerprint == fresh.fingerprint
    model.float().save_pretrained(wide := tmp_path / "wide")
    staged, _ = targets.stage(str(wide), [])
    assert staged.settings.dtype == "bfloat16"
    assert torch.equal(*(each.model.embeddings.embed([7]) for each in (staged, fresh)))


def test_end_tokens_enter_the_fingerprint_and_new_weights_leave_them(start, target, tmp_path):
    new = write_version(target, tmp_path / "new", 1)
    usual = start(new).current.fingerprint
    overridden = start(new, hf_overrides='{"eos_token_id": 7}').current.fingerprint
    edit_json(new / "generation_config.json", eos_token_id=[7, 2])
    assert usual != overridden == start(new).current.fingerprint
    assert start(target).stage(str(new), [])[0].fingerprint == usual


def test_drafting_models_stay_so_that_no_file_is_read_after_a_change(start, target, tmp_path):
    def drafting_models(its):
        create_proposers(Context(its.options, its, mock.Mock(), CostModel(1, 1), None))
        return [each.result() for each in its.drafting_models.values()]

    targets = start(target, drafter=("self", f"sibling:{target}"), draft_timeout="none")
    first = drafting_models(targets.current)
    targets.stage(str(new := write_version(target, tmp_path / "new", 1)), [])
    (new / "model.safetensors").write_bytes(b"")
    targets.commit()
    assert drafting_models(targets.current) == first and len(first) == 2 and all(first)
    assert targets.current.companions["Copy"].is_ready()


def test_an_adapters_fingerprint_tells_the_kind_of_logprobs_too(start, target, tmp_path):
    adapter = LoraModule("a", str(write_adapter(target, tmp_path)))
    its = start(target, lora_modules=(adapter,), logprobs_mode="raw_logits").current
    hello = weights_hello(its.options, its, its.adapter_set)
    assert hello.model_fingerprint.endswith("-logits") and hello.adapters["a"].endswith("-logits")
