"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer that chooses each row's keys.

In GLM-5.2 most layers have none, and take the last one's choice.
"""

from dataclasses import replace

from draftmesh.model.families import common, deepseek
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import (
    IndexerSpec,
    LatentAttentionSpec,
    LayerNormSpec,
    LayerSpec,
    LinearSpec,
    ModelConfig,
)

_DEFAULTS = {
    "index_topk": 2048,
    "index_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
}
_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")


def deepseek_v32(fields: Fields) -> ModelConfig:
    return _decoder(fields.with_defaults(index_n_heads=64, n_group=8, topk_group=4))


def glm5(fields: Fields) -> ModelConfig:
    sizes = {"index_n_heads": 32, "q_lora_rank": 2048, "n_group": 1, "topk_group": 1}
    return _decoder(fields.with_defaults(rms_norm_eps=1e-5, indexer_rope_interleave=True, **sizes))


def _decoder(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_DEFAULTS)
    fields.require(moe_router_dtype="float32")
    dense = deepseek.attention(fields)
    following = replace(dense, cache=replace(dense.cache, chosen=fields.size("index_topk")))
    indexer = _indexer(fields, dense)
    cache = replace(following.cache, head_dim=dense.cache.head_dim + indexer.key.outputs)
    choosing = replace(dense, cache=cache, indexer=indexer)

    def layer(number: int) -> LayerSpec:
        if (kind := fields.of_layer("layer_types", number, _LAYER_TYPES[0])) not in _LAYER_TYPES:
            raise fields.unsupported("layer_types", kind)
        attention = choosing if _has_indexer(fields, number) else following
        return common.pre_norm_layer(fields, attention, deepseek.v3_mlp(fields, number))

    if not _has_indexer(fields, 0):
        raise fields.invalid("the first layer has no indexer")
    return common.decoder(fields, layer)


def _has_indexer(fields: Fields, number: int) -> bool:
    """An MTP layer has its own. Configs say which others do in one of three ways."""
    period, skipped = (
        fields.count("index_topk_freq") or 1,
        fields.count("index_skip_topk_offset", 2),
    )
    default = "shared" if max(number - skipped + 1, 0) % period else "full"
    pattern = list(fields.get("index_topk_pattern", str | list, ""))
    kinds = fields.overriding(indexer_types=fields.get("indexer_types", list, pattern))
    if (kind := kinds.of_layer("indexer_types", number, default)) not in ("full", "shared", *"FS"):
        raise fields.unsupported("indexer_types", kind)
    return kind in ("full", "F") or number == fields.size("num_hidden_layers")


def _indexer(fields: Fields, attention: LatentAttentionSpec) -> IndexerSpec:
    heads, size = fields.size("index_n_heads"), fields.size("index_head_dim")
    if not attention.query_down or size <= attention.rope.size:
        raise fields.invalid("an indexer needs q_lora_rank, and heads longer than their rope")
    name, hidden = "self_attn.indexer", fields.size("hidden_size")
    return IndexerSpec(
        replace(attention.rope, interleaved=fields.flag("indexer_rope_interleave")),
        query=LinearSpec(f"{name}.wq_b", heads * size, attention.query.inputs),
        key=LinearSpec(f"{name}.wk", size, hidden),
        key_norm=LayerNormSpec(f"{name}.k_norm", size, 1e-6),
        head_weights=LinearSpec(f"{name}.weights_proj", heads, hidden),
    )
