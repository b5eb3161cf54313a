"""Reads the config.json of a Gemma 4 assistant, and finds the target's layers that it reads."""

from dataclasses import dataclass, replace
from typing import Any

from draftmesh.model.families import read_family
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.unused import require_all_read
from draftmesh.model.spec import AttentionSpec, CacheSpec, LayerSpec, LinearSpec, ModelConfig

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True)
class ClustersSpec:
    """The vocabulary in equal clusters. Only the `top_k` whose centroids score best get logits."""

    centroids: LinearSpec
    order: str  # the whole name of a tensor with the tokens, cluster by cluster
    top_k: int


@dataclass(frozen=True)
class AssistantSpec:
    # For each of its layers, the target's layer whose cache it reads. None if none is like it.
    sources: tuple[int | None, ...]
    pre: LinearSpec  # from the target's embedding of a token and a state, side by side
    post: LinearSpec  # back to a state
    output: LinearSpec
    clusters: ClustersSpec | None


def is_assistant(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") in _MODEL_TYPES


def parse_assistant(fields: Fields, target: ModelConfig) -> tuple[ModelConfig, AssistantSpec]:
    """Its layers, as they would be with caches of their own, and the rest."""
    text = fields.within("text_config").overriding(
        architectures=["gemma4_text"],
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
        quantization_config=fields.get("quantization_config", dict),
    )
    block = read_family(text)
    require_all_read(text)
    size, wide, tokens = block.hidden_size, fields.size("backbone_hidden_size"), block.vocab_size
    clusters = None
    if fields.flag("use_ordered_embeddings"):
        count = fields.size("num_centroids", 2048)
        top_k = fields.size("centroid_intermediate_top_k", 32)
        if tokens % count or top_k > count:
            raise fields.invalid(f"{tokens} tokens cannot form {count} clusters, {top_k} active")
        centroids = LinearSpec("masked_embedding.centroids", count, size)
        clusters = ClustersSpec(centroids, "masked_embedding.token_ordering", top_k)
    output = "model.embed_tokens" if fields.flag("tie_word_embeddings", True) else "lm_head"
    return block, AssistantSpec(
        tuple(_source(layer, target) for layer in block.layers),
        LinearSpec("pre_projection", size, 2 * wide),
        LinearSpec("post_projection", wide, size),
        LinearSpec(output, tokens, size),
        clusters,
    )


def _source(layer: LayerSpec, target: ModelConfig) -> int | None:
    """The last one that stores keys and values of the same shape, with a window if it has one."""
    own = layer.attention
    assert isinstance(own, AttentionSpec)
    for number, each in reversed(list(enumerate(target.layers))):
        theirs = each.attention
        if not isinstance(theirs, AttentionSpec) or theirs.shares is not None:
            continue
        if _kind(own.cache) == _kind(theirs.cache):
            return number
    return None


def _kind(cache: CacheSpec) -> tuple[int, int, bool]:
    return cache.kv_heads, cache.head_dim, bool(cache.window)


def beside_target(block: ModelConfig, spec: AssistantSpec, target: ModelConfig) -> ModelConfig:
    """The target's layers and then the assistant's, so that its caches lie where the target's do.

    A cache's number of query heads is no part of its layout, so all get the assistant's.
    """

    def changed(layer: LayerSpec, shares: int | None) -> LayerSpec:
        attention, own = layer.attention, block.layers[0].attention
        assert isinstance(attention, AttentionSpec) and isinstance(own, AttentionSpec)
        source = attention if shares is None else target.layers[shares].attention
        assert isinstance(source, AttentionSpec)
        cache = replace(source.cache, heads=own.cache.heads)
        return replace(layer, attention=replace(attention, cache=cache, shares=shares))

    theirs = (changed(target.layers[n], its.shares) for n, its in target.attentions().items())
    return replace(target, layers=(*theirs, *map(changed, block.layers, spec.sources)))
