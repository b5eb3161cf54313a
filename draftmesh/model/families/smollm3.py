"""SmolLM3: Llama with no rope in every fourth layer."""

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.spec import LayerSpec, ModelConfig, RopeSpec


def smollm3(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
    size, interval = common.head_dim(fields), fields.size("no_rope_layer_interval", 4)
    mlp = common.mlp(fields, bias=fields.flag("mlp_bias"))

    def layer(number: int) -> LayerSpec:
        # Despite its name, this list has a 1 for each layer that does have rope.
        has_rope = fields.of_layer("no_rope_layers", number, (number + 1) % interval)
        rope = read_rope(fields, size) if has_rope else RopeSpec(size, 0)
        window = common.window_of(fields, common.layer_type(fields, number, not has_rope))
        window = window if fields.flag("use_sliding_window") else None
        attention = common.attention(fields, fields.flag("attention_bias"), window, rope)
        return common.pre_norm_layer(fields, attention, mlp)

    return common.decoder(fields, layer)
