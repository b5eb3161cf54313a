"""Our models against transformers, computing in float32 on the same weights."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

import draftmesh_kernels
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.layers import latent
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.opening import open_weights
from support.checkpoints import (
    SMOL,
    V3,
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    read_oracle,
    store_as_fp8,
    store_as_mxfp4,
    write_checkpoint,
)
from support.families import VARIANTS
from support.models import BEST, load, logits_of

TOKENS = torch.randint(VOCAB_SIZE, (90,), generator=torch.Generator().manual_seed(0)).tolist()
DEEPSEEK = [variant for variant in VARIANTS if variant.startswith("deepseek")]


def our_logits(model, tokens, kernels, dtype, **settings):
    """A prompt in two chunks, and then a token at a time."""
    ends = [17, *range(len(tokens) - 3, len(tokens))]
    return logits_of(load(model, kernels, dtype, **settings).model, tokens, ends)


@torch.no_grad()
def their_logits(model, tokens):
    return read_oracle(model)(torch.tensor([tokens])).logits[0]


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


def test_block_scaled_fp8_weights_keep_their_values(tmp_path):
    wide = write_checkpoint(tmp_path / "wide", **V3, dtype=torch.float32)
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    widened = store_as_fp8(narrow)
    edit_weights(wide, lambda tensors: tensors.update(widened))
    actual = our_logits(narrow, TOKENS, BEST, "float32")
    assert_close(actual, their_logits(wide, TOKENS), atol=1e-4, rtol=0)


def test_mxfp4_experts_stay_narrow_and_keep_their_values(tmp_path):
    wide = write_checkpoint(tmp_path / "wide", **VARIANTS["gpt-oss"])
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    widened = store_as_mxfp4(narrow)
    edit_weights(wide, lambda tensors: tensors.update(widened))
    checkpoint, expected = Checkpoint(str(narrow)), their_logits(wide, TOKENS)
    weights = open_weights(checkpoint.files, checkpoint.config)
    assert weights.matrix("model.layers.1.mlp.experts.3.up_proj", (96, 64)).format.bits == 4
    assert_close(our_logits(narrow, TOKENS, "reference", "float32"), expected, atol=1e-4, rtol=0)
    for kernels in draftmesh_kernels.available()[:-1]:  # which round the experts' inputs to int8
        actual = our_logits(narrow, TOKENS, kernels, "float32")
        assert 0 < divergence(expected, actual).median() < 1e-3
        assert torch.equal(actual, logits_of(load(narrow, kernels).model, TOKENS))


@pytest.mark.parametrize(
    "variant", ["llama-biases", "qwen3", "gpt-oss", "deepseek-v2", "deepseek-v3", "glm4.5"]
)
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


@pytest.mark.parametrize("variant", ["llama3-rope", "qwen2-yarn", "qwen2-sliding", "phi4-mini"])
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


@pytest.mark.parametrize("variant", ["olmo3", "gemma3"])
def test_an_older_config_scales_only_the_rope_of_layers_without_a_window(variant, tmp_path):
    write_checkpoint(tmp_path, **VARIANTS[variant])
    older = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_local_base_freq=300, **older)
    actual = our_logits(tmp_path, TOKENS, BEST, "float32")
    assert_close(actual, their_logits(tmp_path, TOKENS), atol=1e-4, rtol=0)


def test_longrope_takes_its_short_factors_for_a_short_context(tmp_path):
    write_checkpoint(tmp_path, **VARIANTS["phi4-mini"])
    short = load(tmp_path, max_model_len=64)
    expected = their_logits(tmp_path, TOKENS[:60])
    assert_close(logits_of(short.model, TOKENS[:60]), expected, atol=1e-4, rtol=0)
    longer = [load(tmp_path, max_model_len=length).fingerprint for length in (65, None)]
    assert short.fingerprint != longer[0] == longer[1]


def test_layers_with_other_caches_share_a_block(tmp_path):
    """One layer gets a copy of its kv heads for each head, which changes only what it caches."""
    same = load(write_checkpoint(tmp_path, num_hidden_layers=3)).model

    def repeat(tensors):
        for name in (f"model.layers.1.self_attn.{n}_proj.weight" for n in "kv"):
            tensors[name] = tensors[name].view(2, 16, 64).repeat_interleave(2, 0).flatten(0, 1)

    edit_weights(tmp_path, repeat)
    edit_json(tmp_path / "config.json", num_key_value_heads=4)
    checkpoint, layer = Checkpoint(str(tmp_path)), same.config.layers[0]
    checkpoint.config = replace(same.config, layers=(layer, checkpoint.config.layers[1], layer))
    mixed = LoadedModel(checkpoint, same.settings).model
    assert [cache.shape.layers for cache in mixed.passes.private_cache(1, 16).values()] == [2, 1]
    assert mixed.passes.block_bytes(16) == 16 * checkpoint.config.kv_bytes_per_token("float32")
    assert torch.equal(logits_of(mixed, TOKENS, [40, 41]), logits_of(same, TOKENS))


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
