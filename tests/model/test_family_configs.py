"""Configs as they are published, where transformers writes the same model in other words."""

import json

import gguf
import numpy as np
import pytest
import transformers

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.families import parse_config
from support.checkpoints import SIZES
from support.families import VARIANTS
from support.gguf_files import written


def parsed(variant, **changes):
    """None drops a key."""
    settings = SIZES | VARIANTS[variant]
    config = getattr(transformers, f"{settings.pop('family')}Config")(**settings)
    raw = json.loads(config.to_json_string(use_diff=False)) | changes
    return parse_config({key: value for key, value in raw.items() if value is not None}, variant)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("nemotron3", {"layers_block_type": ["mamba", "mlp", "mamba", "attention", "moe"]}),
        ("nemotron3", {"layers_block_type": None, "hybrid_override_pattern": "M-M*E"}),
        ("nemotron3", {"head_dim": None, "attention_head_dim": 24, "time_step_limit": [0, 1e308]}),
        ("nemotron3", {"rope_theta": 10000, "partial_rotary_factor": 1.0, "norm_eps": 1e-5}),
        ("granite4", {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}),
        ("granite4", {"mamba_d_head": "auto", "normalization_function": "rmsnorm"}),
        ("glm5", {"indexer_types": None, "index_topk_pattern": "FSF"}),
        ("glm5", {"indexer_types": None, "index_topk_freq": 2, "index_skip_topk_offset": 1}),
        ("glm5", {"layer_types": ["deepseek_sparse_attention"] * 3, "moe_router_dtype": "float32"}),
        ("minimax-m2", {"rope_parameters": None, "partial_rotary_factor": None}),
        ("minimax-m2", {"attn_type_list": [1, 1], "qk_norm_type": "per_layer"}),
    ],
)
def test_a_published_spelling_means_the_same(variant, changes):
    assert parsed(variant, **changes) == parsed(variant)


@pytest.mark.parametrize(
    ("variant", "changes", "problem"),
    [
        ("nemotron3", {"time_step_limit": [0.001, 0.1]}, "sets time_step_limit"),
        ("nemotron3", {"mlp_hidden_act": "silu"}, "sets mlp_hidden_act"),
        ("nemotron3", {"n_groups": 3}, "8 heads cannot share 3 groups"),
        ("nemotron3", {"layers_block_type": ["mamba", "mlp"]}, "no layer has attention"),
        ("granite4", {"layer_types": ["mamba", "mamba"]}, "no layer has attention"),
        ("glm5", {"indexer_types": ["shared", "full", "full"]}, "first layer has no indexer"),
        ("glm5", {"index_head_dim": 4}, "heads longer than their rope"),
        ("minimax-m2", {"attn_type_list": [0, 1]}, "sets attn_type_list"),
        ("qwen2", {"rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}, "8 pairs"),
    ],
)
def test_what_would_be_another_model_is_refused(variant, changes, problem):
    with pytest.raises(DraftmeshError, match=problem):
        parsed(variant, **changes)


def test_a_granite_hybrids_gguf_file_says_whether_it_has_a_rope(tmp_path):
    def rope_size(finetuned, turning):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "granitehybrid")
        sizes = {"block_count": 2, "embedding_length": 64, "context_length": 64}
        sizes |= {"attention.head_count": 4, "rope.dimension_count": turning}
        for key, size in (sizes | {"ssm.inner_size": 128, "ssm.time_step_rank": 8}).items():
            writer.add_uint32(f"granitehybrid.{key}", size)
        writer.add_rope_scaling_finetuned(finetuned)
        for name in ("token_embd", "blk.0.ssm_in", "blk.1.attn_q"):
            writer.add_tensor(f"{name}.weight", np.zeros((8, 64), np.float32))
        return Checkpoint(str(written(writer))).config.layers[1].attention.rope.size

    assert (rope_size(False, 8), rope_size(True, 16)) == (0, 16)
    with pytest.raises(DraftmeshError, match="dimension_count"):
        rope_size(True, 8)  # as Bamba's files have it
