"""Gemma 4's encoder, and the unified models' embedding of patches, which has no layers."""

import math
from dataclasses import replace

from draftmesh.model.encoder_spec import (
    BlockNorms,
    EncoderAttentionSpec,
    EncoderLayerSpec,
)
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec
from draftmesh.model.vision.source import BICUBIC, Source
from draftmesh.model.vision.spec import (
    AxialRope,
    Bidirectional,
    Merge,
    PositionsSpec,
    Standardize,
    Step,
    StoredMatrix,
    UnweightedNorm,
    VisionSpec,
)
from draftmesh.v1.common_pb2 import ImageInput

_LAYER_NORM_EPS = 1e-5


def gemma4(source: Source) -> VisionSpec:
    fields, text = source.config.within("vision_config"), source.config.within("text_config")
    hidden, patch = fields.size("hidden_size", 768), fields.size("patch_size", 16)
    merge = fields.size("pooling_kernel_size", 3)
    prefix = source.prefix_of("patch_embedder.input_proj.weight")
    pooling: list[Step] = [Merge(math.sqrt(hidden) / merge**2)]
    if fields.flag("standardize"):
        pooling.append(Standardize(f"{prefix}std_bias", f"{prefix}std_scale", hidden))
    pixels = source.pixels(normalized=False)
    # The model then takes them from [0, 1] to [-1, 1].
    mean = tuple(mean + std / 2 for mean, std in zip(pixels.mean, pixels.std, strict=True))
    places = (2, fields.size("position_embedding_size", 10240), hidden)
    return VisionSpec(
        _image_input(source, patch * merge),
        patch,
        merge,
        replace(pixels, mean=mean, std=tuple(std / 2 for std in pixels.std), channels_last=True),
        (StoredMatrix(f"{prefix}patch_embedder.input_proj.weight", (hidden, 3 * patch**2)),),
        PositionsSpec(f"{prefix}patch_embedder.position_embedding_table", places, 0),
        f"{prefix}encoder.layers",
        (_layer(fields, hidden),) * fields.size("num_hidden_layers", 16),
        (*pooling, *_embedder(source, hidden)),
        AxialRope(fields.within("rope_parameters").number("rope_theta", 100), columns_first=True),
        bidirectional=_bidirectional(text),
        stand_in_token=text.count("pad_token_id"),
    )


def unified(source: Source) -> VisionSpec:
    fields, text = source.config.within("vision_config"), source.config.within("text_config")
    hidden = fields.size("mm_embed_dim", 3840)
    patch = fields.size("patch_size", 16) * fields.size("pooling_kernel_size", 3)
    prefix, inputs = source.prefix_of("patch_dense.weight"), 3 * patch**2
    return VisionSpec(
        _image_input(source, patch),
        patch,
        1,
        replace(source.pixels(normalized=False), channels_last=True),
        (
            LayerNormSpec(f"{prefix}patch_ln1", inputs, _LAYER_NORM_EPS),
            LinearSpec(f"{prefix}patch_dense", hidden, inputs, True),
            LayerNormSpec(f"{prefix}patch_ln2", hidden, _LAYER_NORM_EPS),
        ),
        PositionsSpec(
            f"{prefix}pos_embedding", (fields.size("mm_posemb_size", 1120), 2, hidden), 1
        ),
        "",
        (),
        (LayerNormSpec(f"{prefix}pos_norm", hidden, _LAYER_NORM_EPS), *_embedder(source, hidden)),
        bidirectional=_bidirectional(text.with_defaults(use_bidirectional_attention="vision")),
    )


def _layer(fields: Fields, hidden: int) -> EncoderLayerSpec:
    fields.require(hidden_activation="gelu_pytorch_tanh")
    heads, kv_heads = fields.size("num_attention_heads", 12), fields.size("num_key_value_heads", 12)
    head_dim, inner = fields.size("head_dim", 64), fields.size("intermediate_size", 3072)
    eps, quarter = fields.number("rms_norm_eps", 1e-6), head_dim // 4

    def linear(name: str, outputs: int, inputs: int = hidden) -> LinearSpec:
        return LinearSpec(f"{name}_proj.linear", outputs, inputs)

    def norm(name: str, size: int = hidden) -> NormSpec:
        return NormSpec(name, size, eps)

    attention = EncoderAttentionSpec(
        heads,
        kv_heads,
        head_dim,
        1.0,
        linear("self_attn.q", heads * head_dim),
        linear("self_attn.k", kv_heads * head_dim),
        linear("self_attn.v", kv_heads * head_dim),
        linear("self_attn.o", hidden, heads * head_dim),
        (norm("self_attn.q_norm", head_dim), norm("self_attn.k_norm", head_dim)),
        eps,
        # Each axis turns within its own half of a head.
        tuple(part * quarter + n for part in (0, 2, 1, 3) for n in range(quarter)),
    )
    gate, up = linear("mlp.gate", inner), linear("mlp.up", inner)
    return EncoderLayerSpec(
        attention,
        MlpSpec("gelu", gate, up, linear("mlp.down", hidden, inner)),
        BlockNorms(norm("input_layernorm"), norm("post_attention_layernorm")),
        BlockNorms(norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")),
        fields.flag("use_clipped_linears"),
    )


def _embedder(source: Source, hidden: int) -> tuple[Step, ...]:
    eps = source.config.within("vision_config").number("rms_norm_eps", 1e-6)
    name = source.prefix_of("embedding_projection.weight") + "embedding_projection"
    return UnweightedNorm(hidden, eps), LinearSpec(name, source.text_size, hidden)


def _bidirectional(text: Fields) -> Bidirectional:
    return "windowed" if text.get("use_bidirectional_attention", str) == "vision" else "none"


def _image_input(source: Source, token_side: int) -> ImageInput:
    tokens = min(source.processor.size("max_soft_tokens", 280), source.max_tokens)
    return source.image_input(
        BICUBIC,
        fit=ImageInput.FIT_FILL,
        token_side=token_side,
        max_pixels=tokens * token_side**2,
        placeholder="<|image|>",
        token="<|image|>",
        before="<|image>",
        after="<image|>",
    )
