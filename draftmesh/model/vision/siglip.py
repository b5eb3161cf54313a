"""The families whose encoder is SigLIP: SmolVLM (Idefics3) and Gemma 3."""

import math
from dataclasses import replace

from draftmesh.model.encoder_spec import BlockNorms, EncoderAttentionSpec, EncoderLayerSpec
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec
from draftmesh.model.vision.source import BILINEAR, LANCZOS, Source, activation
from draftmesh.model.vision.spec import Merge, PositionsSpec, StoredMatrix, VisionSpec
from draftmesh.v1.common_pb2 import ImageInput

_PATCHES = "embeddings.patch_embedding"
_DEFAULTS = {
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "layer_norm_eps": 1e-6,
}


def smolvlm(source: Source) -> VisionSpec:
    fields = source.config.within("vision_config").with_defaults(
        **_DEFAULTS, hidden_size=1152, num_attention_heads=16, patch_size=32
    )
    side, merge = fields.size("image_size"), source.config.size("scale_factor", 2)
    if (tile := source.processor.within("max_image_size").size("longest_edge", side)) != side:
        raise source.processor.unsupported("max_image_size", tile)
    longest = source.processor.within("size").size("longest_edge", 4 * side)
    if not source.processor.flag("do_image_splitting", True):
        longest = side
    tile_tokens = (side // fields.size("patch_size") // merge) ** 2
    # The whole image takes a tile too.
    most_tiles = math.isqrt(max(1, source.max_tokens // tile_tokens - 1))
    image_input = source.image_input(
        LANCZOS,
        fit=ImageInput.FIT_TILES,
        side=side,
        longest_side=min(longest, most_tiles * side),
        placeholder="<image>",
        token="<image>",
        before="<fake_token_around_image><global-img>",
        after="<fake_token_around_image>",
        before_tile="<fake_token_around_image><row_{row}_col_{column}>",
    )
    spec = _siglip(source, fields, merge, image_input)
    name = source.prefix_of("projection.proj.weight") + "projection.proj"
    project = LinearSpec(name, source.text_size, fields.size("hidden_size") * merge**2)
    return replace(spec, projector=(*spec.projector, Merge(), project))


def gemma3(source: Source) -> VisionSpec:
    fields = source.config.within("vision_config").with_defaults(
        **_DEFAULTS, hidden_size=768, num_attention_heads=12, patch_size=16
    )
    side, hidden = fields.size("image_size"), fields.size("hidden_size")
    tokens_a_side = math.isqrt(source.config.size("mm_tokens_per_image", 256))
    merge = side // fields.size("patch_size") // tokens_a_side
    image_input = source.image_input(
        BILINEAR,
        fit=ImageInput.FIT_SQUARE,
        side=side,
        placeholder="<start_of_image>",
        token="<image_soft_token>",
        before="\n\n<start_of_image>",
        after="<end_of_image>\n\n",
    )
    spec = _siglip(source, fields, merge, image_input)
    prefix = source.prefix_of("mm_soft_emb_norm.weight")
    projector = (
        *spec.projector,
        Merge(1 / merge**2),
        NormSpec(f"{prefix}mm_soft_emb_norm", hidden, fields.number("layer_norm_eps"), True),
        StoredMatrix(
            f"{prefix}mm_input_projection_weight", (hidden, source.text_size), transposed=True
        ),
    )
    return replace(spec, projector=projector, bidirectional="all")


def _siglip(source: Source, fields: Fields, merge: int, image_input: ImageInput) -> VisionSpec:
    """Its projector has only the last norm."""
    hidden, inner, heads, patch = map(
        fields.size, ("hidden_size", "intermediate_size", "num_attention_heads", "patch_size")
    )
    prefix, head_dim = source.prefix_of(f"{_PATCHES}.weight"), hidden // heads
    if not merge or image_input.side % (patch * merge):
        raise fields.unsupported("image_size", image_input.side)
    image_input.token_side = patch * merge

    def norm(name: str) -> LayerNormSpec:
        return LayerNormSpec(name, hidden, fields.number("layer_norm_eps"))

    query, key, value, output = (
        LinearSpec(f"self_attn.{name}_proj", hidden, hidden, True)
        for name in ("q", "k", "v", "out")
    )
    scale = 1 / math.sqrt(head_dim)
    layer = EncoderLayerSpec(
        EncoderAttentionSpec(heads, heads, head_dim, scale, query, key, value, output),
        MlpSpec(
            activation(fields),
            None,
            LinearSpec("mlp.fc1", inner, hidden, True),
            LinearSpec("mlp.fc2", hidden, inner, True),
        ),
        BlockNorms(norm("layer_norm1")),
        BlockNorms(norm("layer_norm2")),
    )
    patches, places = prefix + _PATCHES, (image_input.side // patch) ** 2
    return VisionSpec(
        image_input,
        patch,
        merge,
        source.pixels(),
        (StoredMatrix(f"{patches}.weight", (hidden, 3, patch, patch), f"{patches}.bias"),),
        PositionsSpec(f"{prefix}embeddings.position_embedding.weight", (places, hidden)),
        f"{prefix}encoder.layers",
        (layer,) * fields.size("num_hidden_layers"),
        (norm(f"{prefix}post_layernorm"),),
    )
