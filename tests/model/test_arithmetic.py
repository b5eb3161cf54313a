"""Every back end gives the same bits, and a change to one needs a new ARITHMETIC_VERSION."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import draftmesh_kernels
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.spec import RopeSpec
from draftmesh.model.weights.gguf_blocks import BLOCKS
from draftmesh.model.weights.quantized import _grouped
from draftmesh_kernels import _cpu
from support import digests
from support.adapters import write_adapter
from support.checkpoints import edit_weights, store_as_fp8, store_as_mxfp4, write_checkpoint
from support.digests import PARTS, digest_of, invented, model_digest, part_digest
from support.families import VARIANTS
from support.formats import any_weight
from support.gguf_files import write_gguf
from support.models import BEST, load
from support.quantized import store_quantized

BACK_ENDS = draftmesh_kernels.available()[:-1]
BF16 = {"dtype": "bfloat16"}
FP8_CACHE = BF16 | {"cache_dtype": "fp8"}


def with_adapter(folder):
    path = write_adapter(folder, folder / "adapter", r=3, use_rslora=True)
    tensors = load_file(path := path / "adapter_model.safetensors")
    save_file({name: invented(name, *t.shape) / 2048 for name, t in tensors.items()}, path)


def as_gguf(folder):
    def kind(name):
        return "Q8_0" if "attn" in name else "Q4_0"

    return write_gguf(folder, folder / "model.gguf", kind)


def with_near_ties(folder):
    def level(tensors):
        for name in filter(re.compile("lm_head|mlp.gate.weight").search, tensors):
            first = tensors[name][0].float()
            tensors[name] = first + (invented(name, *tensors[name].shape) % 2) / (1 << 26)

    edit_weights(folder, level)


# A variant, how it is loaded, and how its files are rewritten.
CASES = {
    "dense": ("llama-biases", {}),
    "bfloat16": ("mistral-sliding", BF16),
    "float16": ("llama-float16", BF16),
    "int8-fp8": ("llama3-rope", FP8_CACHE | {"quantization": "int8"}),
    "int4": ("llama-tied", BF16 | {"quantization": "int4"}),
    "tree-across-256": ("qwen2-yarn", BF16 | {"prompt": 254}),
    "adapter": ("llama", BF16, with_adapter),
    "gguf": ("qwen3", BF16, as_gguf),
    "awq": ("llama", BF16, lambda folder: store_quantized(folder, "awq")),
    "experts": ("qwen3-moe", BF16),
    "near-ties": ("qwen3-moe", {}, with_near_ties),
    "multipliers": ("granite-moe", BF16),
    "longrope": ("phi4-mini", BF16),
    "whole-norms": ("olmo3", FP8_CACHE),
    "soft-cap": ("gemma3", BF16),
    "per-layer": ("gemma4", FP8_CACHE),
    "sinks-mxfp4": ("gpt-oss", BF16, store_as_mxfp4),
    "mla": ("deepseek-v3", BF16),
    "mla-fp8": ("deepseek-v2-lite", FP8_CACHE, store_as_fp8),
    "recurrent": ("qwen3.5", BF16),
    "recurrent-experts": ("qwen3-next", {}),
    "mamba": ("nemotron3", BF16),
    "sparse-mla": ("glm5", FP8_CACHE),
    "growing-queries": ("ministral3", BF16),
}
# As AWQ, GPTQ and compressed-tensors give them: bits, the group's size, and whether inputs are
# scattered among the groups.
PACKED = {"awq": (4, 64, False), "gptq8": (8, 128, False), "reordered": (4, 80, True)}
FORMATS = [*BLOCKS, *PACKED, "fp8", "float16"]
# Add a version, and never edit one.
DIGESTS = {
    2: {
        "dense": "681e321f7242",
        "bfloat16": "8d7c73c634ad",
        "float16": "6aa2e0fec99e",
        "int8-fp8": "d1c6ff10953b",
        "int4": "0a4bef66e7c1",
        "tree-across-256": "5da0b3efe9d7",
        "adapter": "3fc40e81d078",
        "gguf": "e78e9db8c491",
        "awq": "4ca53ece3a7f",
        "experts": "652a1cf90fb6",
        "near-ties": "79f2624ad46c",
        "multipliers": "4877a1da0273",
        "longrope": "d1f662da6fed",
        "whole-norms": "b1273bef809d",
        "soft-cap": "d2f6788464ba",
        "per-layer": "1932721fee02",
        "sinks-mxfp4": "379ce8cbd54c",
        "mla": "bee315cae351",
        "mla-fp8": "c518d39c6d46",
        "recurrent": "0502a4864b09",
        "recurrent-experts": "f91a1b70c95e",
        "mamba": "e70548c601bc",
        "sparse-mla": "6ee09b70504e",
        "growing-queries": "f48e6990c874",
        "Q4_0 products": "f3ad5f9017ae",
        "Q4_1 products": "e71fb04efa31",
        "Q5_0 products": "778fa702f8ed",
        "Q5_1 products": "cca4bed457d2",
        "Q8_0 products": "e03ec1ed8577",
        "Q2_K products": "ae0a950ffa8c",
        "Q3_K products": "9e375b831e4a",
        "Q4_K products": "ea677d9eea09",
        "Q5_K products": "7468bb365494",
        "Q6_K products": "467db35e2d34",
        "IQ4_NL products": "48b25362c802",
        "IQ4_XS products": "251d1f68029c",
        "MXFP4 products": "b41d06368127",
        "NVFP4 products": "c225a399b6e2",
        "IQ1_S products": "82ee5fbfdc84",
        "IQ1_M products": "82109dae54ca",
        "IQ2_XXS products": "4d5a3dceab9b",
        "IQ2_XS products": "2716b637ac76",
        "IQ2_S products": "7efb7271c2c6",
        "IQ3_XXS products": "5b19fa08cb90",
        "IQ3_S products": "26a5498743ea",
        "TQ1_0 products": "00f2f390c1c4",
        "TQ2_0 products": "00f2f390c1c4",
        "awq products": "8d7dc22f0173",
        "gptq8 products": "1a1593145143",
        "reordered products": "1deb9312f961",
        "fp8 products": "805895a1842b",
        "float16 products": "c3ca1fd3f4d0",
        "functions": "c83dd55d069d",
        "ropes-at-100000": "53bc998ac317",
        "near-ties-of-tokens": "09818d099193",
        "near-ties-of-experts": "5bcb3b1f23ec",
    }
}
# What a processor without AVX would make of torch, MKL, numpy and glibc.
OLD_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "NPY_DISABLE_CPU_FEATURES": " ".join(
        np.show_config("dicts")["SIMD Extensions"].get("found", [])
    ),
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX2,-AVX,-FMA,-FMA4",
}
ELSEWHERE = """
import json, pathlib, sys, torch
from support.digests import PARTS, model_digest, part_digest
from support.models import BEST
assert torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")
models = json.loads(sys.argv[1]).items()
found = {case: model_digest(pathlib.Path(path), BEST, **its) for case, (path, its) in models}
print(json.dumps([found, {name: part_digest(name, BEST) for name in PARTS}]))
"""
# Those of torch's operations on floats that round no more than once, by IEEE's rules.
SINGLE_ROUNDINGS = re.compile(
    "add|r?sub|mul|div|reciprocal|round|neg|abs|a?max|a?min|clamp|where|arange|to_copy|copy|clone|"
    "cat|stack|repeat|index|index_put|index_select|constant_pad_nd|unsafe_view|fill|scalar_tensor|"
    "(new_)?(empty|zeros|ones|full)(_like)?"
)


def recorded(case):
    return DIGESTS[draftmesh_kernels.ARITHMETIC_VERSION][case]


def invent(tensors):
    for name, tensor in tensors.items():
        tensor.copy_(invented(name, *tensor.shape) / 512 + ("norm" in name))


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def write(case):
        variant, _, *rewrites = CASES[case]
        folder = write_checkpoint(tmp_path_factory.mktemp(case), **VARIANTS[variant])
        edit_weights(folder, invent)
        torch.manual_seed(0)  # for uniform numbers, which take no function but the generator
        for rewrite in rewrites:
            rewrite(folder)
        return next(folder.glob("*.gguf"), folder)

    return write


def invented_matrix(kind, outputs, inputs):
    if kind in PACKED:
        bits, group, scattered = PACKED[kind]
        group_of = torch.arange(inputs) * (7 if scattered else 1) % inputs // group
        codes = invented("codes", outputs, inputs).view(torch.uint8) >> 8 - bits
        scales = (invented("scales", outputs, -(-inputs // group)) / 4096).half()
        zeros = torch.tensor(128) if bits == 8 else invented("zeros", *scales.shape) & 15
        return _grouped(codes, bits, scales, zeros, group_of)
    weight = any_weight(kind, outputs, inputs)
    for name, tensor in weight.tensors.items():
        values = invented(name, *tensor.shape)
        if kind == "fp8" and name == "values":
            values &= ~1  # no NaN
        tensor.copy_(values / 4096 if tensor.is_floating_point() else values.view(tensor.dtype))
    return weight


def matrix_digest(weight, kernels):
    matrix = draftmesh_kernels.load(kernels, threads=2).matrix(weight)
    # With all bits of a mantissa in use.
    products = [matrix.linear(invented("inputs", rows, weight.inputs) / 61) for rows in (1, 13)]
    return digest_of([*products, matrix.embed([0, len(weight) - 1])])


@pytest.mark.parametrize("case", CASES)
def test_blocks_tokens_and_logprobs_have_the_bits_of_their_version(case, model_of):
    found = {name: model_digest(model_of(case), name, **CASES[case][1]) for name in BACK_ENDS}
    assert found == dict.fromkeys(BACK_ENDS, (recorded(case), found[BEST][1]))


@pytest.mark.parametrize("kind", FORMATS)
def test_each_formats_products_have_the_bits_of_their_version(kind):
    weight = invented_matrix(kind, 40, 768)
    found = {name: matrix_digest(weight, name) for name in BACK_ENDS}
    assert found == dict.fromkeys(BACK_ENDS, recorded(f"{kind} products"))


@pytest.mark.parametrize("part", PARTS)
def test_the_scalar_parts_have_the_bits_of_their_version(part):
    assert part_digest(part, BEST) == recorded(part)


def test_other_code_paths_of_the_libraries_change_no_bit_and_no_fingerprint(model_of):
    models = {case: (model_of(case), settings) for case, (_, settings, *_) in CASES.items()}
    paths = os.pathsep.join([str(Path(digests.__file__).parents[1]), *sys.path])
    output = subprocess.check_output(
        [sys.executable, "-c", ELSEWHERE, json.dumps(models, default=str)],
        env=os.environ | OLD_PROCESSOR | {"PYTHONPATH": paths},
    )
    here = {case: list(model_digest(path, BEST, **its)) for case, (path, its) in models.items()}
    assert json.loads(output) == [here, {part: recorded(part) for part in PARTS}]


def test_torch_computes_nothing_that_another_build_could_round_otherwise(model_of):
    used = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            floats = any(torch.is_tensor(x) and x.is_floating_point() for x in tree_leaves(result))
            powers_of_two = operation is torch.ops.aten.pow.Scalar and args[0] == 2
            if floats and not (operation.is_view or powers_of_two):
                used.add(operation.overloadpacket.__name__.strip("_"))
            return result

    models = {case: model_of(case) for case in CASES}
    with Watch():
        for case, path in models.items():
            model_digest(path, BEST, **CASES[case][1])
    assert "mul" in used
    assert [name for name in used if not SINGLE_ROUNDINGS.fullmatch(name)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_the_kernels_call_no_function_of_libm_that_rounds_as_it_likes():
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", _cpu.__file__], text=True)
    assert "memcpy" in symbols
    assert not re.findall(r" (?:exp|log|pow|sin|cos|tan|erf)(?:2|10|1p|m1|h|cos)?f?\b", symbols)


@pytest.mark.parametrize("rope", [digests.ROPES[0], RopeSpec(64, 64), RopeSpec(96, 96)])
def test_rope_at_position_100000_is_that_of_correctly_rounded_frequencies(rope):
    exponents = (torch.arange(0, rope.size, 2) / rope.size).double()
    angles = (100_000 * (1 / (rope.theta**exponents).float())).double()
    ours = Rotations(rope, "cpu", 1 << 17)._page(100_000)[0]
    assert torch.equal(ours, torch.cat([angles.cos(), angles.sin()]).float())


def test_a_head_changes_the_blocks_and_not_the_answers(trained):
    plain, drafted = load(trained), load(trained, drafter="mtp")
    assert plain.fingerprint == drafted.fingerprint
    assert plain.block_fingerprint != drafted.block_fingerprint


def test_what_is_not_exact_has_a_fingerprint_of_its_own(model_of):
    path = model_of("mla")
    forms = [(BEST, "absorbed"), (BEST, "auto"), (BEST, "expanded"), ("reference", "absorbed")]
    assert len({load(path, name, mla_prefill=form).fingerprint for name, form in forms}) == 4


def test_another_version_gives_another_fingerprint(target, monkeypatch):
    before = load(target).fingerprint
    assert load(target).fingerprint == before
    monkeypatch.setattr(draftmesh_kernels, "ARITHMETIC_VERSION", 0)
    assert load(target).fingerprint != before
