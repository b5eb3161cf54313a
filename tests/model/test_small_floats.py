"""Checkpoints of small floats, from ModelOpt and others, and stacks of quantised experts."""

import json
import shutil
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.weights.fp4 import nvfp4
from support.checkpoints import VOCAB_SIZE, edit_json, edit_weights, write_checkpoint
from support.families import MOE
from support.models import BEST, load, logits_of
from support.quantized import (
    as_fp8,
    as_mxfp4,
    as_nvfp4,
    compressed,
    stack_experts,
    store_narrow,
    store_quantized,
)

TOKENS = torch.randint(VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
# A writer, and a quantization_config.
KINDS = {
    "autofp8": (as_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "ministral": (
        partial(as_fp8, scale_name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": None},
    ),
    "modelopt-fp8": (as_fp8, {"quant_algo": "FP8", "ignore": ["lm_head"]}),
    "modelopt-rows": (
        partial(as_fp8, per_output=True),
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "modelopt-nvfp4": (as_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "nvfp4": (partial(as_nvfp4, inverted=True), compressed("nvfp4-pack-quantized", 4, "float")),
    "mxfp4": (as_mxfp4, compressed("mxfp4-pack-quantized", 4, "float")),
}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 32}  # whole groups
    return write_checkpoint(tmp_path_factory.mktemp("experts"), dtype=torch.float32, **MOE | sizes)


@pytest.fixture
def narrow(experts, tmp_path):
    return shutil.copytree(experts, tmp_path / "narrow")


def logits(folder, *kernels):
    return logits_of(load(folder, *kernels).model, TOKENS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_the_model_that_its_values_make(kind, experts, narrow, tmp_path):
    values = store_narrow(narrow, *KINDS[kind])
    wide = shutil.copytree(experts, tmp_path / "wide")
    edit_weights(wide, lambda tensors: tensors.update(values))
    Checkpoint(str(narrow)).require_known_tensors()
    expected, model = logits(wide), load(narrow).model
    assert_close(logits(narrow, "reference"), expected, atol=1e-4, rtol=0)
    actual = logits_of(model, TOKENS)
    assert (actual - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()
    assert torch.equal(actual, logits_of(model, TOKENS, [1, 8, 9, 46]))


def test_nvfp4_keeps_its_values_where_a_run_is_not_full():
    parts, values = as_nvfp4(torch.randn(5, 80))
    weight = nvfp4(parts["weight_scale_2"], parts["weight_scale"], parts["weight"])
    assert torch.equal(draftmesh_kernels.load(BEST, 1).matrix(weight).embed(range(5)), values)


def test_modelopts_settings_may_have_a_file_of_their_own(narrow):
    store_narrow(narrow, *KINDS["modelopt-fp8"])
    expected = logits(narrow)
    edit_json(narrow / "config.json", quantization_config=None)
    path = narrow / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert torch.equal(logits(narrow), expected)
    path.write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(DraftmeshError, match="ModelOpt weights of type W4A8_AWQ"):
        Checkpoint(str(narrow))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "FP8", "exclude_modules": ["model.language_model.layers.*.self_attn*"]},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {f"model.layers.{n}.mlp": {"quant_algo": "FP8"} for n in (0, 1)},
        },
    ],
)
def test_modules_that_stay_floats_count_as_such(copy, settings):
    plain = Checkpoint(str(copy)).config
    edit_json(copy / "config.json", quantization_config=settings)
    saved = plain.weight_bytes("bfloat16") - Checkpoint(str(copy)).config.weight_bytes("bfloat16")
    assert saved == sum(layer.mlp.weights_read(1) for layer in plain.layers)


@pytest.mark.parametrize(("method", "outputs_axis"), [("awq", 1), ("gptq", 1), ("w4a16", 0)])
def test_packed_experts_may_be_stacked(narrow, method, outputs_axis):
    store_quantized(narrow, method)
    expected = logits(narrow)
    stack_experts(narrow, outputs_axis)
    Checkpoint(str(narrow)).require_known_tensors()
    assert torch.equal(logits(narrow), expected)
    name = "model.layers.1.mlp.experts.down_proj." + ("scales" if outputs_axis else "weight_scale")
    edit_weights(narrow, lambda tensors: tensors.update({name: tensors[name][:2].clone()}))
    with pytest.raises(DraftmeshError, match=f"{name} lacks expert 2"):
        load(narrow)


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_experts_may_be_stacked(narrow, transposed):
    def in_blocks(weight):
        scales = torch.rand(len(weight) // 8, weight.shape[1] // 8) / 100 + 0.001
        return {"weight": (weight * 100).to(torch.float8_e4m3fn), "weight_scale_inv": scales}, None

    def transpose(tensors):
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if t.dim() == 3}

    store_narrow(narrow, in_blocks, {"quant_method": "fp8", "weight_block_size": [8, 8]})
    expected = logits(narrow)
    stack_experts(narrow, 0, lambda part: part.removeprefix("weight"))
    if transposed:
        edit_weights(narrow, transpose)
    assert torch.equal(logits(narrow), expected)
