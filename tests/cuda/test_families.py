"""The layers that only some families have, on the CUDA back end, against the reference."""

from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.decoder import Decoder
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.opening import open_weights
from draftmesh_kernels import ReferenceKernels, Span
from support.checkpoints import soften_attention, store_as_mxfp4, write_checkpoint
from support.families import GEMMA4, GPT_OSS, VARIANTS

SIZES = {"head_dim": 64, "sliding_window": 4, "initializer_range": 0.08}
# A token takes every expert, so that rounding cannot change its choice.
FAMILIES = {
    "gemma4": (GEMMA4 | {"global_head_dim": 512, "num_experts": 2}, soften_attention),
    "gpt-oss": (GPT_OSS | {"num_local_experts": 2, "swiglu_limit": 1.0}, store_as_mxfp4),
}


@pytest.mark.parametrize(("config", "edit"), FAMILIES.values(), ids=FAMILIES)
def test_a_chunk_and_replayed_trees(kernels, flashinfer, config, edit, tmp_path):
    edit(write_checkpoint(tmp_path, **config | SIZES))
    checkpoint = Checkpoint(str(tmp_path))

    def logits_on(kernels):
        weights = open_weights(checkpoint.files, checkpoint.config)
        settings = Settings(kernels, "bfloat16", "bfloat16")
        model = Decoder(checkpoint.config, Loader(weights, settings))
        cache, logits = model.passes.private_cache(4, 4), []
        for start, end in pairwise([0, 8, 9, 10]):
            span, progress = Span(range(4), start, end + 2, [-1, -1]), model.progress
            logits.append(model.logits(model.forward(range(start + 3, end + 5), [span], cache)))
        return torch.cat(logits).cpu(), model.progress - progress

    (expected, _), (actual, last_progress) = logits_on(ReferenceKernels()), logits_on(kernels)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
    assert last_progress == 1  # no layer ran in Python


@pytest.mark.parametrize("name", ["nemotron3", "glm5"])
def test_mamba_and_sparse_mla_run_a_chunk_and_a_tree(kernels, name, tmp_path):
    """In float32, so that rounding changes no choice of keys or of experts."""
    small = {"index_topk": 3} if name == "glm5" else {"mamba_num_heads": 2}
    write_checkpoint(tmp_path, **VARIANTS[name] | small)
    checkpoint = Checkpoint(str(tmp_path))

    def logits_on(kernels):
        weights = open_weights(checkpoint.files, checkpoint.config)
        model = Decoder(checkpoint.config, Loader(weights, Settings(kernels, "float32", "float32")))
        cache = model.passes.private_cache(2, 4)
        spans = Span(range(2), 0, 4), Span(range(2), 4, 7, [-1, -1])
        passes = [model.forward(range(s.start + 3, s.end + 3), [s], cache) for s in spans]
        return model.logits(torch.cat(passes)).cpu()

    assert_close(logits_on(kernels), logits_on(ReferenceKernels()), atol=1e-3, rtol=0)
