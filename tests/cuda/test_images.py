"""Image encoders, M-RoPE and Gemma's masks on the CUDA back end, against the reference."""

import pytest

from draftmesh.config.images import ImageFlags
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.loader import Settings
from draftmesh_kernels import ReferenceKernels
from support.pictures import picture
from support.vision import logits_of, message, opening_of, write_seeing

SIZES = {"head_dim": 64, "initializer_range": 0.08}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
FAMILIES = {"gemma3": {"sliding_window": 30}, "qwen3-vl": {"rope_parameters": ROPE}}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_with_an_image(kernels, flashinfer, name, tmp_path):
    checkpoint = Checkpoint(str(write_seeing(tmp_path, name, **SIZES | FAMILIES[name])))

    def logits_on(kernels, in_parts=False):
        settings = Settings(kernels, "bfloat16", "bfloat16")
        loaded = LoadedModel(checkpoint, settings, images=ImageFlags())
        opening = opening_of(tmp_path, loaded.vision.input, [message(picture(24, 16), "a")])
        return logits_of(loaded, opening, in_parts=in_parts).cpu()

    expected, actual = logits_on(ReferenceKernels()), logits_on(kernels, name == "gemma3")
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
