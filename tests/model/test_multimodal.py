"""The text model of a multimodal checkpoint. test_logits.py compares it with transformers."""

import json

import pytest
import torch

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.families.multimodal import text_name
from support.checkpoints import END, edit_json, edit_weights, write_checkpoint
from support.families import VARIANTS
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
