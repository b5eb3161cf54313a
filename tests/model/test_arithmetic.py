"""A change to any bit of a logit or of a block must come with a new ARITHMETIC_VERSION."""

import hashlib
import math

import numpy as np
import pytest
import torch

import draftmesh_kernels
from draftmesh.model.layers.cache import Kept
from draftmesh.model.weights.gguf_blocks import BLOCKS
from draftmesh.model.weights.quantized import _grouped
from draftmesh_kernels import Span
from support.checkpoints import V3, edit_weights, write_checkpoint
from support.families import QWEN3_5, QWEN3_NEXT
from support.formats import any_weight
from support.models import load

MOE = {"family": "Qwen3Moe", "num_experts": 6, "num_experts_per_tok": 2}
CASES = {
    "dense": ({"attention_bias": True}, {}),
    "bfloat16": ({"family": "Mistral", "sliding_window": 20}, {"dtype": "bfloat16"}),
    "int8-fp8": ({}, {"dtype": "bfloat16", "quantization": "int8", "cache_dtype": "fp8"}),
    "experts": (MOE | {"moe_intermediate_size": 24}, {"dtype": "bfloat16"}),
    "mla": (V3, {"dtype": "bfloat16"}),
    "int4": ({}, {"dtype": "bfloat16", "quantization": "int4"}),
    "recurrent": (QWEN3_5, {"dtype": "bfloat16"}),
    "recurrent-fused": (QWEN3_NEXT | {"mlp_only_layers": [0, 1, 2]}, {}),
}
# As AWQ, GPTQ and compressed-tensors give them: bits, the group's size, and whether inputs are
# scattered among the groups.
PACKED = {"awq": (4, 64, False), "gptq8": (8, 128, False), "reordered": (4, 80, True)}
# For the portable and AVX2 kernels, which every x86-64 test machine has; the wider ones are
# compiled from the same source. Add a version, and never edit one.
DIGESTS = {
    1: {
        "dense": ["b837f4424085", "bc00be17e717"],
        "bfloat16": ["71e56e801e17", "5e56e0b44d2e"],
        "int8-fp8": ["61366c804a26", "568fe14b219a"],
        "experts": ["5e71289f0dd6", "4b7aedeb4303"],
        "mla": ["6fd0660fab2f", "7171b0c92cc0"],
        "int4": ["da649a08f1e7", "b26a44a8a2e4"],
        "recurrent": ["e0b25534ca3d", "75bb69976866"],
        "recurrent-fused": ["01342f07b560", "13f227d3a330"],
        "Q4_0": ["c877626ac30f", "f3ad5f9017ae"],
        "Q4_1": ["6dd46592e32d", "e71fb04efa31"],
        "Q5_0": ["6ee54bc2d366", "778fa702f8ed"],
        "Q5_1": ["f871a6d293ba", "cca4bed457d2"],
        "Q8_0": ["fd06bf7f1ba7", "e03ec1ed8577"],
        "Q2_K": ["bc4663408bb3", "ae0a950ffa8c"],
        "Q3_K": ["d66c0924d195", "9e375b831e4a"],
        "Q4_K": ["6d2aefbd57c1", "ea677d9eea09"],
        "Q5_K": ["4208a0071306", "7468bb365494"],
        "Q6_K": ["c4d2f7139478", "467db35e2d34"],
        "IQ4_NL": ["16ef5a3d708a", "48b25362c802"],
        "IQ4_XS": ["066c77e6ac90", "251d1f68029c"],
        "MXFP4": ["ea8f19eef09a", "b41d06368127"],
        "awq": ["dfc5238a879f", "8d7dc22f0173"],
        "gptq8": ["b23efb88efd2", "1a1593145143"],
        "reordered": ["f3d9370b61d1", "1deb9312f961"],
        "fp8": ["8dc44babd450", "805895a1842b"],
        "float16": ["efc7652b1329", "c3ca1fd3f4d0"],
    }
}


on_x86 = pytest.mark.skipif("avx2" not in draftmesh_kernels.available(), reason="x86-64's bits")


def invented(name, *shape):
    """Signed bytes that depend on no library's random numbers."""
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return torch.from_numpy(np.frombuffer(data, np.int8).copy()).view(shape)


def invent(tensors):
    for name, tensor in tensors.items():
        tensor.copy_(invented(name, *tensor.shape) / 512 + ("norm" in name))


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


def digest(folder, kernels, settings):
    model = load(folder, kernels, **settings).model
    memory = torch.zeros(4, model.passes.block_bytes(16), dtype=torch.uint8)
    states = model.passes.state_memory(1)
    cache, hashed = model.passes.cache(memory, 16, states), hashlib.sha256()
    for span in (Span(range(4), 0, 40), Span(range(4), 40, 44, [-1, -1, 0])):
        logits = model.logits(model.forward(range(span.start, span.end), [span], cache))
        hashed.update(logits.numpy().tobytes() + memory.numpy().tobytes())
        hashed.update(states.numpy().tobytes())
    cache.keep([Kept(span, [0, 2])])  # replays the accepted path on the recurrent state
    hashed.update(states.numpy().tobytes())
    return hashed.hexdigest()[:12]


def matrix_digest(weight, kernels):
    matrix, hashed = draftmesh_kernels.load(kernels, threads=2).matrix(weight), hashlib.sha256()
    for rows in (1, 13):
        x = invented("inputs", rows, weight.inputs) / 61  # with all bits of a mantissa in use
        hashed.update(matrix.linear(x).numpy().tobytes())
    hashed.update(matrix.embed([0, len(weight) - 1]).numpy().tobytes())
    return hashed.hexdigest()[:12]


@on_x86
@pytest.mark.parametrize("case", CASES)
def test_logits_and_blocks_have_the_bits_of_their_version(case, tmp_path):
    config, settings = CASES[case]
    # With this base, rope's frequencies are powers of two, and so the same in any libm.
    rope = {"rope_type": "default", "rope_theta": 65536.0}
    edit_weights(write_checkpoint(tmp_path, **config, rope_parameters=rope), invent)
    digests = [digest(tmp_path, kernels, settings) for kernels in ("portable", "avx2")]
    assert digests == DIGESTS[draftmesh_kernels.ARITHMETIC_VERSION][case]


@on_x86
@pytest.mark.parametrize("kind", [*BLOCKS, *PACKED, "fp8", "float16"])
def test_each_formats_products_have_the_bits_of_their_version(kind):
    weight = invented_matrix(kind, 40, 768)
    digests = [matrix_digest(weight, kernels) for kernels in ("portable", "avx2")]
    assert digests == DIGESTS[draftmesh_kernels.ARITHMETIC_VERSION][kind]


def test_another_version_gives_another_fingerprint(target, monkeypatch):
    before = load(target).fingerprint
    assert load(target).fingerprint == before
    monkeypatch.setattr(draftmesh_kernels, "ARITHMETIC_VERSION", 0)
    assert load(target).fingerprint != before
