"""What is special to Qwen3.5 and Qwen3-Next. test_logits.py compares them with transformers."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from draftmesh.config.drafters import Drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.layers.cache import Kept
from draftmesh_kernels import Span
from support.checkpoints import edit_json, edit_weights
from support.families import VARIANTS
from support.hybrids import stack_experts, their_mtp_logits, write_hybrid
from support.models import cache_for, features_of, head_logits, load, logits_of

TOKENS = list(range(3, 48))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, names = tmp_path_factory.mktemp("hybrids"), ("qwen3.5-multimodal", "qwen3.5-moe")
    return {name: write_hybrid(root / name, **VARIANTS[name]) for name in (*names, "qwen3-next")}


def test_the_mtp_layer_is_the_default_head_and_matches_transformers_layers(folders):
    for folder in folders.values():
        assert find_head(Drafters(), Checkpoint(str(folder))).config.kind == "mtp"
        actual = head_logits(load(folder, drafter="mtp"), TOKENS)
        assert_close(actual, their_mtp_logits(folder, TOKENS), atol=1e-4, rtol=0)


def test_stacked_experts_are_the_same_model(folders, tmp_path):
    stacked = shutil.copytree(folders["qwen3.5-moe"], tmp_path / "stacked")
    edit_weights(stacked, stack_experts)
    one, other = (load(each, drafter="mtp") for each in (stacked, folders["qwen3.5-moe"]))
    assert torch.equal(logits_of(one.model, TOKENS), logits_of(other.model, TOKENS))
    assert torch.equal(head_logits(one, TOKENS), head_logits(other, TOKENS))


def test_taped_trees_and_their_commits_have_the_bits_of_plain_decoding(folders):
    model = load(folders["qwen3-next"], dtype="bfloat16", cache_dtype="fp8").model
    plain, cache, blocks = features_of(model, TOKENS), cache_for(model, 64), range(4)
    model.forward(TOKENS[:9], [Span(blocks, 0, 9)], cache)
    for start in (9, 13, 17):
        first, *path = TOKENS[start : start + 4]
        tokens, parents = [first, 99, path[0], 98, path[1], 97, path[2]], [-1, -1, 1, 1, 0, 3]
        span = Span(blocks, start, start + 7, parents)
        assert torch.equal(model.forward(tokens, [span], cache)[::2], plain[start : start + 4])
        cache.keep([Kept(span, [1, 3, 5])])
    assert torch.equal(model.forward(TOKENS[21:22], [Span(blocks, 21, 22)], cache)[0], plain[21])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"linear_num_value_heads": 5}, "5 value heads cannot share 2 key heads"),
        ({"layer_types": ["linear_attention"] * 3}, "no layer has full attention"),
        ({"layer_types": ["mamba"] * 3}, "layer_types has mamba"),
        ({"output_gate_type": "sigmoid"}, "unsupported output_gate_type sigmoid"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folders, tmp_path, changes, problem):
    shutil.copy(folders["qwen3.5-moe"] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(DraftmeshError, match=problem):
        Checkpoint(str(tmp_path))
