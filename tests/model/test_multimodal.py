"""The text model of a multimodal checkpoint. test_logits.py compares it with transformers."""

import json

import pytest
import torch
from torch.testing import assert_close

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.families.multimodal import text_name
from draftmesh.model.layers.rope import Rotations
from support.checkpoints import END, edit_json, edit_weights, read_oracle, write_checkpoint
from support.families import MROPE, VARIANTS
from support.models import load, logits_of


@pytest.fixture
def wrapped(tmp_path):
    return write_checkpoint(tmp_path, **VARIANTS["gemma3-multimodal"])


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_both_layouts_of_the_tensors_give_one_model(prefix, wrapped):
    expected = logits_of(load(wrapped).model, range(30))

    def rename(tensors):
        for name in [name for name in tensors if "language_model" in name]:
            tensors[text_name(name).replace("model.", prefix, 1)] = tensors.pop(name)

    edit_weights(wrapped, rename)
    assert Checkpoint(str(wrapped)).has_tensor("model.norm.weight")
    assert torch.equal(logits_of(load(wrapped).model, range(30)), expected)


def test_end_tokens_come_from_the_wrapper_or_else_its_text_model(wrapped):
    (wrapped / "generation_config.json").unlink()
    text = json.loads((wrapped / "config.json").read_text())["text_config"] | {"eos_token_id": 7}
    for outer, ends in ((None, {END, 7}), ([8, 9], {END, 8, 9})):
        edit_json(wrapped / "config.json", text_config=text, eos_token_id=outer)
        assert Vocabulary(Checkpoint(str(wrapped))).end_tokens == ends


def test_a_text_config_may_give_only_what_differs_from_the_defaults(tmp_path):
    """As Gemma 3 4B's does."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert round(Checkpoint(str(tmp_path)).config.weights_read(1) / 1e9, 2) == 3.88


@pytest.mark.parametrize("variant", ["qwen2.5-vl", "qwen3-vl", "qwen3.5-multimodal"])
def test_each_pair_turns_by_the_axis_that_transformers_gives_it(variant, tmp_path):
    write_checkpoint(tmp_path, **VARIANTS[variant])
    rope = Checkpoint(str(tmp_path)).config.layers[1].attention.rope
    positions = torch.randint(200, (3, 9), generator=torch.Generator().manual_seed(0))
    [table] = [m for m in read_oracle(tmp_path).modules() if hasattr(m, "mrope_section")]
    cos, sin = (each[0, :, : rope.size // 2] for each in table(torch.zeros(1), positions[:, None]))
    ours = Rotations(rope, torch.device("cpu"), 256).on_axes(*positions.tolist())
    assert_close(ours.view(9, 2, -1)[..., : rope.size // 2], torch.stack([cos, sin], 1))


def test_qwen2_5_vl_is_published_with_a_flat_config(tmp_path):
    expected = Checkpoint(str(write_checkpoint(tmp_path, **VARIANTS["qwen2.5-vl"]))).config
    config = json.loads((tmp_path / "config.json").read_text())
    flat = config.pop("text_config") | config | {"rope_parameters": None, "rope_theta": 1e3}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": MROPE["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert Checkpoint(str(tmp_path)).config == expected


def test_qwen3_vls_stacks_of_experts_may_lie_either_way(tmp_path):
    expected = logits_of(load(write_checkpoint(tmp_path, **VARIANTS["qwen3-vl-moe"])).model, [3, 4])

    def transpose(tensors):
        stacks = [name for name in tensors if ".experts." in name]
        assert len(stacks) == 4
        tensors |= {name: tensors[name].mT.contiguous() for name in stacks}

    edit_weights(tmp_path, transpose)
    assert torch.equal(logits_of(load(tmp_path).model, [3, 4]), expected)
