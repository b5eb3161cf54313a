"""Our models against transformers, computing in float32 on the same weights."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftmesh_kernels
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.layers import latent
from support.checkpoints import (
    SMOL,
    V2,
    V3,
    VOCAB_SIZE,
    edit_weights,
    store_as_fp8,
    write_checkpoint,
)
from support.models import BEST, load, logits_of

TOKENS = torch.randint(VOCAB_SIZE, (90,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
DEEPSEEK_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
MOE = {
    "family": "Qwen3Moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}
VARIANTS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-sharded": {"shard_size": "40KB"},
    "llama-float16": {"dtype": torch.float16},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "llama-small-heads": {"num_attention_heads": 8, "num_key_value_heads": 8},
    "llama3-rope": {"rope_parameters": LLAMA3},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"family": "Mistral", "sliding_window": None, "head_dim": 24},
    "mistral-sliding": {"family": "Mistral", "sliding_window": 20},
    "qwen2": {"family": "Qwen2"},
    "qwen2-sliding": {"family": "Qwen2", **SLIDING},
    "qwen2-yarn": {"family": "Qwen2", "rope_parameters": YARN},
    "qwen3": {"family": "Qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3-yarn": {
        "family": "Qwen3",
        "rope_parameters": YARN
        | {"beta_fast": 8, "beta_slow": 2, "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False},
    },
    "qwen3-moe": MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3-moe-every-other": MOE | {"decoder_sparse_step": 2, "attention_bias": True},
    "deepseek-v2-lite": V2 | {"q_lora_rank": None, "rope_parameters": DEEPSEEK_YARN},
    "deepseek-v2": V2
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    | {"routed_scaling_factor": 3.0, "attention_bias": True, "rms_norm_eps": 1e-3},
    "deepseek-v3": V3 | {"rope_parameters": DEEPSEEK_YARN},
    "deepseek-v3-plain": V3
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
}
DEEPSEEK = [variant for variant in VARIANTS if variant.startswith("deepseek")]


def our_logits(model, tokens, kernels, dtype, **settings):
    """A prompt in two chunks, and then a token at a time."""
    ends = [17, *range(len(tokens) - 3, len(tokens))]
    return logits_of(load(model, kernels, dtype, **settings).model, tokens, ends)


@torch.no_grad()
def their_logits(model, tokens):
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return oracle(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture_matches_transformers(variant, tmp_path):
    write_checkpoint(tmp_path, **VARIANTS[variant])
    expected = their_logits(tmp_path, TOKENS)
    for kernels in draftmesh_kernels.available():
        actual = our_logits(tmp_path, TOKENS, kernels, "float32")
        assert_close(actual, expected, atol=1e-4, rtol=0)


def divergence(logits, others):
    return (logits.softmax(1) * (logits.log_softmax(1) - others.log_softmax(1))).sum(1)


@pytest.mark.parametrize("variant", DEEPSEEK)
def test_mla_matches_transformers_in_both_forms_at_any_chunk_size(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(latent, "PIECE_TOKENS", 23)
    write_checkpoint(tmp_path, **VARIANTS[variant])
    expected = their_logits(tmp_path, TOKENS)
    for kernels, form in [(BEST, "expanded"), ("reference", "expanded"), (BEST, "absorbed")]:
        model = load(tmp_path, kernels, mla_prefill=form).model
        sizes = (1, 2, 7, 16, 23, 24, 47, 89, 90)
        results = [logits_of(model, TOKENS, range(0, 90, size)) for size in sizes]
        for actual in results:
            assert_close(actual, expected, atol=2e-4, rtol=0)
        # Chunks of one token are always absorbed, so this also shows that the other form ran.
        assert torch.equal(results[0], results[-1]) == (form == "absorbed")


def test_block_scaled_fp8_weights_are_widened(tmp_path):
    wide = write_checkpoint(tmp_path / "wide", **V3, dtype=torch.float32)
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    widened = store_as_fp8(narrow)
    edit_weights(wide, lambda tensors: tensors.update(widened))
    actual = our_logits(narrow, TOKENS, BEST, "float32")
    assert_close(actual, their_logits(wide, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama-biases", "qwen3", "deepseek-v2", "deepseek-v3"])
@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_an_fp8_cache_is_scaled_to_its_values_and_is_the_same_in_any_chunks(
    variant, size, tmp_path
):
    """Without scales, values of the first size would all be 0, and those of the last 448."""

    def resize(tensors):
        for name, tensor in tensors.items():
            if "v_proj" in name or "kv_a_layernorm" in name:
                tensor *= size
            elif ("kv_b_proj" if "deepseek" in variant else "o_proj.weight") in name:
                tensor /= size

    edit_weights(write_checkpoint(tmp_path, **VARIANTS[variant]), resize)
    expected, model = (
        logits_of(load(tmp_path).model, TOKENS),
        load(tmp_path, cache_dtype="fp8").model,
    )
    whole = logits_of(model, TOKENS)
    assert torch.equal(whole, logits_of(model, TOKENS, range(0, 90, 7)))
    expanded = load(tmp_path, cache_dtype="fp8", mla_prefill="expanded").model
    for actual in (whole, logits_of(expanded, TOKENS, [40])):
        assert 0 < divergence(expected, actual).median() < 0.01


@pytest.mark.parametrize("variant", ["llama3-rope", "qwen2-yarn", "qwen2-sliding"])
def test_a_config_from_before_transformers_5_means_the_same(variant, tmp_path):
    write_checkpoint(tmp_path, **VARIANTS[variant])
    expected = Checkpoint(str(tmp_path)).config
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    kind = rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    config.pop("layer_types", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint(str(tmp_path)).config == expected


def test_smollm2_matches_transformers():
    text = (
        "Speculative decoding lets a small model guess several tokens, which a large model then "
        "checks in a single pass. The capital of France is Paris, and 12 times 12 is 144."
    )
    tokens = AutoTokenizer.from_pretrained(SMOL).encode(text)
    expected = their_logits(SMOL, tokens)
    assert_close(our_logits(SMOL, tokens, BEST, "float32"), expected, atol=1e-3, rtol=0)
    # A narrow cache rounds keys and values, so the distributions are compared.
    for cache_dtype, limit in (("bfloat16", 0.005), ("fp8", 0.1)):
        rounded = our_logits(SMOL, tokens, BEST, "bfloat16", cache_dtype=cache_dtype)
        assert divergence(expected, rounded).max() < limit
