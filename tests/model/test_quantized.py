"""Quantised safetensors, and `--quantization`."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.weights.opening import open_weights
from support.checkpoints import V3, VOCAB_SIZE, edit_json, edit_weights, write_checkpoint
from support.families import MOE
from support.gguf_files import write_gguf
from support.models import load, logits_of
from support.quantized import METHODS, store_quantized

TOKENS = torch.randint(VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()


def distance(logits, expected):
    return (logits - expected).norm(dim=1).median() / expected.norm(dim=1).median()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", [{"intermediate_size": 96}, MOE], ids=["dense", "experts"])
def test_a_quantised_checkpoint_is_the_model_that_its_values_make(method, family, tmp_path):
    wide = write_checkpoint(tmp_path / "wide", dtype=torch.float32, **family)
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    values = store_quantized(narrow, method)
    edit_weights(wide, lambda tensors: tensors.update(values))
    checkpoint = Checkpoint(str(narrow))
    weights = open_weights(checkpoint.files, checkpoint.config)
    for name, tensor in values.items():
        part = (slice(8, 24), slice(12, 24))
        cut = weights.matrix(name.removesuffix(".weight"), tuple(tensor.shape), *part)
        assert torch.equal(cut.float(), tensor[part])
    expected, model = logits_of(load(wide).model, TOKENS), load(narrow).model
    assert_close(logits_of(load(narrow, "reference").model, TOKENS), expected, atol=1e-4, rtol=0)
    actual = logits_of(model, TOKENS)
    assert distance(actual, expected) < 0.05  # its inputs are rounded to int8
    assert torch.equal(actual, logits_of(model, TOKENS, [1, 8, 9, 46]))


@pytest.mark.parametrize("given", [{}, {"w_bit": 4, "q_group_size": 32}], ids=["none", "autoawq"])
def test_awq_takes_the_sizes_that_a_config_leaves_out_from_its_tensors(given, tmp_path):
    store_quantized(write_checkpoint(tmp_path, intermediate_size=96), "awq")
    expected = logits_of(load(tmp_path).model, TOKENS)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq"} | given)
    assert torch.equal(logits_of(load(tmp_path).model, TOKENS), expected)


@pytest.mark.parametrize("shape", [(104, 1), (1,), ()])
def test_fp8_with_a_scale_for_each_output_or_for_all_keeps_its_values(copy, shape):
    name, scales = "model.layers.0.mlp.up_proj", torch.rand(shape)
    values = torch.randn(104, 64).to(torch.float8_e4m3fn)
    stored = {f"{name}.weight": values, f"{name}.weight_scale": scales}
    edit_weights(copy, lambda tensors: tensors.update(stored))
    groups = {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}
    config = METHODS["w8a8"][1] | {"format": "float-quantized", "config_groups": groups}
    edit_json(copy / "config.json", quantization_config=config)
    checkpoint = Checkpoint(str(copy))
    weight = open_weights(checkpoint.files, checkpoint.config).matrix(name, (104, 64))
    assert torch.equal(
        load(copy).model.kernels.matrix(weight).embed(range(104)), values.float() * scales
    )


@pytest.mark.parametrize(
    ("method", "changes", "cause"),
    [
        ("awq", {"version": "gemv"}, "AWQ weights in the layout gemv"),
        ("awq", {"bits": None, "w_bit": 3}, "AWQ weights of 3 bits"),
        ("gptq", {"bits": 3}, "GPTQ weights of 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "layout marlin"),
        ("gptq", {"format": "marlin"}, "layout marlin"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("awq", {"quant_method": "bitsandbytes"}, "BITSANDBYTES weights"),
        ("awq", {"group_size": 64}, r"scales is \[2, 64\], not \[1, 64\]"),
        ("awq", {"quant_method": "gptq"}, r"qweight is \[64, 8\], not \[8, 64\]"),
    ],
)
def test_what_would_be_misread_is_refused(copy, method, changes, cause):
    store_quantized(copy, method)
    edit_json(copy / "config.json", quantization_config=METHODS[method][1] | changes)
    with pytest.raises(DraftmeshError, match=cause):
        load(copy)


@pytest.mark.parametrize("family", [{}, MOE, V3], ids=["dense", "experts", "mla"])
def test_int4_rounds_floats_more_than_int8_and_is_the_same_in_any_chunks(family, tmp_path):
    folder = write_checkpoint(tmp_path, **family, initializer_range=0.05)
    models = [load(folder, quantization=each).model for each in ("none", "int8", "int4")]
    exact, int8, int4 = (logits_of(model, TOKENS) for model in models)
    assert distance(int8, exact) < distance(int4, exact) < 0.3
    assert torch.equal(int4, logits_of(models[2], TOKENS, [1, 8, 9, 46]))


def test_quantization_rounds_a_float_gguf_and_leaves_a_quantised_one(tmp_path):
    folder = write_checkpoint(tmp_path / "model", intermediate_size=96)
    for kind, same in (("F16", False), ("Q8_0", True)):
        file = write_gguf(folder, tmp_path / f"{kind}.gguf", kind)
        both = (logits_of(load(file, quantization=q).model, TOKENS) for q in ("none", "int4"))
        assert torch.equal(*both) == same


@pytest.mark.parametrize("family", [{}, V3], ids=["dense", "mla"])
def test_an_fp8_cache_takes_its_scales_into_quantised_weights(family, tmp_path):
    file = write_gguf(write_checkpoint(tmp_path / "model", **family), tmp_path / "m.gguf", "Q4_1")
    exact, rounded = (
        logits_of(load(file, cache_dtype=c).model, TOKENS) for c in ("float32", "fp8")
    )
    assert 0 < distance(rounded, exact) < 0.2


@pytest.mark.parametrize("method", ["awq", "gptq", "w4a16"])
def test_packed_weights_that_the_config_does_not_mention_are_named(method, tmp_path):
    """Early checkpoints keep their settings in another file, or under another key."""
    store_quantized(write_checkpoint(tmp_path), method)
    edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(DraftmeshError, match=r"packed weights .* no quantization_config; add"):
        load(tmp_path)
