"""DFlash 2, DSpark and Gemma 4's assistant, against the reference on the CPU."""

import pytest

from draftmesh.config.drafters import Drafters
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.loader import Settings
from draftmesh_kernels.reference import ReferenceKernels
from support.assistants import CLUSTERS, assistant_logits, write_assistant
from support.checkpoints import soften_attention, write_checkpoint
from support.dflash import DFLASH2, DSPARK, block_logits, write_head
from support.families import GEMMA4_LARGE

TOKENS = list(range(3, 12))
GEMMA = GEMMA4_LARGE | {"family": "Gemma4Text", "hidden_size_per_layer_input": 0}
GEMMA |= {"head_dim": 64, "global_head_dim": 128}


def assert_like_the_reference(kernels, model, drafter, logits_of):
    checkpoint, both = Checkpoint(str(model)), []
    for each in (ReferenceKernels(), kernels):
        settings = Settings(each, "bfloat16", "bfloat16")
        loaded = LoadedModel(checkpoint, settings, find_head(Drafters([drafter]), checkpoint))
        both.append(logits_of(loaded).cpu())
    loaded.warm_up(2, 2, 16)
    expected, actual = both
    shared = expected.isfinite() & actual.isfinite()  # rounding may change the last candidate
    assert shared.sum() > 0.6 * expected.isfinite().sum()
    assert (actual - expected)[shared].norm() < 0.05 * expected[shared].norm()


@pytest.mark.parametrize("kind", [DFLASH2, DSPARK], ids=["dflash2", "dspark"])
def test_a_head_with_a_correction(kernels, tmp_path, kind):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1, head_dim=64)
    head = write_head(tmp_path / "head", [0], head_dim=64, num_hidden_layers=1, **kind)
    assert_like_the_reference(
        kernels, model, f"dflash:{head}", lambda it: block_logits(it, TOKENS, guesses=TOKENS)
    )


def test_an_assistant(kernels, tmp_path):
    model = soften_attention(write_checkpoint(tmp_path / "model", **GEMMA))
    head = write_assistant(tmp_path / "head", GEMMA, **CLUSTERS)
    assert_like_the_reference(
        kernels, model, f"assistant:{head}", lambda it: assistant_logits(it, TOKENS, [5])
    )
