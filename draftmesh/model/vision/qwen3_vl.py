"""The encoder of Qwen3-VL and Qwen3.5. An image keeps about its own size."""

import math
from dataclasses import replace

from draftmesh.model.encoder_spec import BlockNorms, EncoderAttentionSpec, EncoderLayerSpec
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec
from draftmesh.model.vision.source import BICUBIC, Source, activation
from draftmesh.model.vision.spec import (
    AxialRope,
    Merge,
    PositionsSpec,
    Step,
    StoredMatrix,
    VisionSpec,
)
from draftmesh.v1.common_pb2 import ImageInput

_EPS = 1e-6


def qwen3_vl(source: Source) -> VisionSpec:
    fields = source.config.within("vision_config")
    hidden, inner = fields.size("hidden_size", 1152), fields.size("intermediate_size", 4304)
    heads, patch = fields.size("num_heads", 16), fields.size("patch_size", 16)
    merge, frames = fields.size("spatial_merge_size", 2), fields.size("temporal_patch_size", 2)
    prefix, merged = source.prefix_of("patch_embed.proj.weight"), hidden * merge**2
    query, key, value = LinearSpec("attn.qkv", 3 * hidden, hidden, True).split(*[hidden] * 3)
    output, head_dim = LinearSpec("attn.proj", hidden, hidden, True), hidden // heads
    scale = 1 / math.sqrt(head_dim)
    layer = EncoderLayerSpec(
        EncoderAttentionSpec(heads, heads, head_dim, scale, query, key, value, output),
        _mlp("mlp", activation(fields), hidden, inner, hidden),
        BlockNorms(LayerNormSpec("norm1", hidden, _EPS)),
        BlockNorms(LayerNormSpec("norm2", hidden, _EPS)),
    )

    def merger(name: str, norm_size: int) -> tuple[Step, ...]:
        norm = LayerNormSpec(f"{prefix}{name}.norm", norm_size, _EPS)
        mlp = _mlp(prefix + name, "gelu_erf", merged, merged, source.text_size)
        return (Merge(), norm, mlp) if norm_size == merged else (norm, Merge(), mlp)

    # Qwen3.5's config may list such layers, though it has no mergers for them.
    stacked = f"{prefix}deepstack_merger_list.0.norm.weight" in source.tensors
    tapped = fields.integers("deepstack_visual_indexes") if stacked else ()
    patches, places = f"{prefix}patch_embed.proj", fields.size("num_position_embeddings", 2304)
    return VisionSpec(
        _image_input(source, patch * merge),
        patch,
        merge,
        replace(source.pixels(), frames=frames),
        (StoredMatrix(f"{patches}.weight", (hidden, 3, frames, patch, patch), f"{patches}.bias"),),
        PositionsSpec(f"{prefix}pos_embed.weight", (places, hidden)),
        f"{prefix}blocks",
        (layer,) * fields.size("depth", 27),
        merger("merger", hidden),
        AxialRope(fields.within("rope_parameters").number("rope_theta", 10000)),
        tuple((at, merger(f"deepstack_merger_list.{n}", merged)) for n, at in enumerate(tapped)),
    )


def _mlp(name: str, activation: str, inputs: int, inner: int, outputs: int) -> MlpSpec:
    return MlpSpec(
        activation,
        None,
        LinearSpec(f"{name}.linear_fc1", inner, inputs, True),
        LinearSpec(f"{name}.linear_fc2", outputs, inner, True),
    )


def _image_input(source: Source, token_side: int) -> ImageInput:
    fields, size = source.processor, source.processor.within("size")
    least = fields.size("min_pixels", size.size("shortest_edge", 256 * 256))
    most = fields.size("max_pixels", size.size("longest_edge", 4096 * 4096))
    most = min(most, source.max_tokens * token_side**2)
    return source.image_input(
        BICUBIC,
        fit=ImageInput.FIT_NEAREST,
        token_side=token_side,
        min_pixels=min(least, most),
        max_pixels=most,
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
        token="<|image_pad|>",
        before="<|vision_start|>",
        after="<|vision_end|>",
    )
