"""Phi-3, Phi-4 and Phi-4-mini: fused projections, partial rope and LongRoPE."""

from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.spec import LinearSpec, ModelConfig


def phi3(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    hidden, older_names = fields.size("hidden_size"), {"su": "longrope", "yarn": "longrope"}
    rope = read_rope(fields, common.head_dim(fields), partial=True, aliases=older_names)
    attention = common.attention(fields, window=common.sliding_window(fields), rope=rope)
    sizes = [each.outputs for each in (attention.query, attention.key, attention.value)]
    query, key, value = LinearSpec("self_attn.qkv_proj", sum(sizes), hidden).split(*sizes)
    attention = replace(attention, query=query, key=key, value=value)

    size = fields.size("intermediate_size")
    gate, up = LinearSpec("mlp.gate_up_proj", 2 * size, hidden).split(size, size)
    mlp = replace(common.mlp(fields), gate=gate, up=up)
    return common.decoder(fields, lambda _: common.pre_norm_layer(fields, attention, mlp))
