"""A change to any bit of a logit or of a block must come with a new ARITHMETIC_VERSION."""

import hashlib

import numpy as np
import pytest
import torch

import draftmesh_kernels
from draftmesh_kernels import Span
from support.checkpoints import V3, edit_weights, write_checkpoint
from support.models import load

MOE = {"family": "Qwen3Moe", "num_experts": 6, "num_experts_per_tok": 2}
CASES = {
    "dense": ({"attention_bias": True}, {}),
    "bfloat16": ({"family": "Mistral", "sliding_window": 20}, {"dtype": "bfloat16"}),
    "int8-fp8": ({}, {"dtype": "bfloat16", "quantization": "int8", "cache_dtype": "fp8"}),
    "experts": (MOE | {"moe_intermediate_size": 24}, {"dtype": "bfloat16"}),
    "mla": (V3, {"dtype": "bfloat16"}),
}
# For the portable and AVX2 kernels, which every x86-64 test machine has; the wider ones are
# compiled from the same source. Add a version, and never edit one.
DIGESTS = {
    1: {
        "dense": ["b837f4424085", "bc00be17e717"],
        "bfloat16": ["71e56e801e17", "5e56e0b44d2e"],
        "int8-fp8": ["61366c804a26", "568fe14b219a"],
        "experts": ["5e71289f0dd6", "4b7aedeb4303"],
        "mla": ["6fd0660fab2f", "7171b0c92cc0"],
    }
}


def invent(tensors):
    """Weights that depend on no library's random numbers."""
    for name, tensor in tensors.items():
        data = hashlib.shake_128(name.encode()).digest(tensor.numel())
        values = torch.from_numpy(np.frombuffer(data, np.int8) / 512).view(tensor.shape)
        tensor.copy_(values + ("norm" in name))


def digest(folder, kernels, settings):
    model = load(folder, kernels, **settings).model
    memory = torch.zeros(4, model.passes.block_bytes(16), dtype=torch.uint8)
    cache, hashed = model.passes.cache(memory, 16), hashlib.sha256()
    for span in (Span(range(4), 0, 40), Span(range(4), 40, 44, [-1, -1, 0])):
        logits = model.logits(model.forward(range(span.start, span.end), [span], cache))
        hashed.update(logits.numpy().tobytes() + memory.numpy().tobytes())
    return hashed.hexdigest()[:12]


@pytest.mark.skipif("avx2" not in draftmesh_kernels.available(), reason="recorded on x86-64")
@pytest.mark.parametrize("case", CASES)
def test_logits_and_blocks_have_the_bits_of_their_version(case, tmp_path):
    config, settings = CASES[case]
    # With this base, rope's frequencies are powers of two, and so the same in any libm.
    rope = {"rope_type": "default", "rope_theta": 65536.0}
    edit_weights(write_checkpoint(tmp_path, **config, rope_parameters=rope), invent)
    digests = [digest(tmp_path, kernels, settings) for kernels in ("portable", "avx2")]
    assert digests == DIGESTS[draftmesh_kernels.ARITHMETIC_VERSION][case]


def test_another_version_gives_another_fingerprint(target, monkeypatch):
    before = load(target).fingerprint
    assert load(target).fingerprint == before
    monkeypatch.setattr(draftmesh_kernels, "ARITHMETIC_VERSION", 0)
    assert load(target).fingerprint != before
