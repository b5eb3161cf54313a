"""Gemma 4's configs. test_logits.py compares its layers with transformers'."""

import json

import pytest
import torch

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.families import parse_config
from support.checkpoints import soften_attention, write_checkpoint
from support.families import GEMMA4
from support.models import load, logits_of

E2B = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}


def test_the_published_keys_mean_what_transformers_saves_in_their_place(tmp_path):
    saved = Checkpoint(str(write_checkpoint(tmp_path, **GEMMA4))).config
    config = json.loads((tmp_path / "config.json").read_text())
    del config["per_layer_config"]
    config |= {key: GEMMA4[key] for key in ("global_head_dim", "num_global_key_value_heads")}
    assert parse_config(config, "published") == saved


def test_e2b_reads_half_its_weights_in_a_pass_and_caches_15_layers():
    config = parse_config(E2B, "E2B")
    assert round(config.weights_read(1) / 1e9, 1) == 2.3
    assert round(config.weight_bytes("bfloat16") / 2e9, 1) == 4.6
    assert [layer.attention.shares for layer in config.layers[14:20]] == [None, 13, 13, 13, 13, 14]
    assert config.kv_bytes_per_token("bfloat16") == (12 * 256 + 3 * 512) * 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_kv_shared_layers": 35}, "layer 0 has no earlier layer"),  # as its draft models
        ({"num_kv_shared_layers": 32}, "layer 4 has no earlier layer"),
        ({"vocab_size_per_layer_input": 100}, "only 100 tokens"),
        ({"use_bidirectional_attention": "all"}, "is an encoder"),
        ({"enable_moe_block": True}, "top_k_experts is missing"),
        ({"per_layer_config": {"04": 512}}, "04 is 512"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(changes, cause):
    with pytest.raises(DraftmeshError, match=cause):
        parse_config(E2B | changes, "E2B")


def test_a_layer_that_shares_an_fp8_cache_undoes_its_sources_scales(tmp_path):
    soften_attention(write_checkpoint(tmp_path, **GEMMA4 | {"enable_moe_block": False}))
    expected = logits_of(load(tmp_path).model, range(60))
    model = load(tmp_path, cache_dtype="fp8").model
    actual = logits_of(model, range(60))
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()
    assert torch.equal(actual, logits_of(model, range(60), range(0, 60, 7)))
