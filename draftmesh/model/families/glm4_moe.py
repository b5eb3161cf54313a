"""GLM-4.5 to 4.7: rope on half of each head, and DeepSeek-V3's experts and MTP layer.

GLM-4.7-Flash has DeepSeek's attention too.
"""

from draftmesh.model.families import common, deepseek
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.spec import ModelConfig

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
}


def glm4_moe(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(partial_rotary_factor=0.5, **DEFAULTS)
    attention = common.attention(
        fields,
        fields.flag("attention_bias"),
        rope=read_rope(fields, common.head_dim(fields), partial=True),
        qk_norms=common.head_norms(fields) if fields.flag("use_qk_norm") else None,
    )
    attention = common.without_output_bias(attention)
    return common.decoder(
        fields,
        lambda number: common.pre_norm_layer(fields, attention, deepseek.v3_mlp(fields, number)),
    )


def lite(fields: Fields) -> ModelConfig:
    return deepseek.v3(fields.with_defaults(q_lora_rank=768, routed_scaling_factor=1.8, **DEFAULTS))
