"""Gemma 3: GELU, `1 + weight` norms around each block, and mixed windows."""

import math
from dataclasses import replace

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import of_layer_type
from draftmesh.model.spec import LayerSpec, ModelConfig, NormSpec

# The multimodal checkpoints give only what differs from these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}


def gemma3(fields: Fields) -> ModelConfig:
    if fields.flag("use_bidirectional_attention"):
        raise DraftmeshError(f"{fields.model} is an encoder; use a model that generates text")
    fields = fields.with_defaults(**_DEFAULTS)
    fields = fields.overriding(hidden_act=fields.get("hidden_activation", str, "gelu_pytorch_tanh"))
    local = fields.overriding(rope_theta=fields.number("rope_local_base_freq", 10000))
    pattern, size = fields.size("sliding_window_pattern", 6), common.head_dim(fields)

    def norm(name: str, size: int | None = None) -> NormSpec:
        return replace(common.norm(fields, name, size), plus_one=True)

    def layer(number: int) -> LayerSpec:
        kind = common.layer_type(fields, number, (number + 1) % pattern != 0)
        attention = common.attention(
            of_layer_type(fields if kind == "full_attention" else local, kind),
            fields.flag("attention_bias"),
            common.window_of(fields, kind),
            scale=1 / math.sqrt(fields.number("query_pre_attn_scalar", 256)),
            qk_norms=(norm("self_attn.q_norm", size), norm("self_attn.k_norm", size)),
        )
        return LayerSpec(
            attention,
            common.mlp(fields),
            before_attention=norm("input_layernorm"),
            after_attention=norm("post_attention_layernorm"),
            before_mlp=norm("pre_feedforward_layernorm"),
            after_mlp=norm("post_feedforward_layernorm"),
        )

    capped = fields.values.get("final_logit_softcapping")
    return common.decoder(
        fields,
        layer,
        last_norm=norm("model.norm"),
        embedding_scale=math.sqrt(fields.size("hidden_size")),
        logit_cap=fields.number("final_logit_softcapping") if capped else None,
    )
