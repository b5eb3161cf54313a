"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen2's and Qwen3's, with M-RoPE."""

from draftmesh.model.families import qwen
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import ModelConfig

_QWEN3 = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True}


def qwen2_5(fields: Fields) -> ModelConfig:
    defaults = {"rope_theta": 1e6, "mrope_section": [16, 24, 24], "max_window_layers": 80}
    return qwen.qwen2(fields.with_defaults(rms_norm_eps=1e-5, **defaults))


def qwen3(fields: Fields) -> ModelConfig:
    return qwen.qwen3(fields.with_defaults(**_QWEN3))


def qwen3_moe(fields: Fields) -> ModelConfig:
    return qwen.qwen3_moe(fields.with_defaults(norm_topk_prob=True, **_QWEN3))
