"""A model as plain data: its layers, their tensors' names and what each caches. Needs no torch.

A family writes these from config.json, and `layers/` builds what computes them. Names within a
layer are relative to it, and lack the `.weight` or `.bias` at their end.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

from draftmesh.model.logarithm import log

DTYPE_BYTES = {"bfloat16": 2, "float32": 4, "fp8": 1}
_ROUNDED_BYTES = {"int8": 1, "int4": 4.5 / 8}


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm over each run of `size` elements."""

    name: str
    size: int
    eps: float
    plus_one: bool = False  # it multiplies by `1 + weight`


@dataclass(frozen=True)
class LayerNormSpec:
    """It centres its input, and has a bias."""

    name: str
    size: int
    eps: float


@dataclass(frozen=True)
class LinearSpec:
    name: str
    outputs: int
    inputs: int
    bias: bool = False
    # Set where one stored tensor holds several matrices:
    fused_outputs: int = 0  # the tensor's rows, of which ours start at `first_output`
    first_output: int = 0
    fused_groups: int = 1  # the rows are this many equal groups, each with a part of every matrix
    stacked: int = 0  # the tensor has a first dimension of this size, with an entry an expert

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs

    def split(self, *sizes: int, groups: int = 1) -> list["LinearSpec"]:
        """The matrices that lie one above the other in this one, or in each group of its rows."""
        fused = replace(self, fused_outputs=self.outputs, fused_groups=groups)
        return [
            replace(fused, outputs=size, first_output=(end - size) // groups)
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]


@dataclass(frozen=True)
class RopeSpec:
    head_dim: int
    size: int  # how many of a head's elements turn; 0 for a layer without rope
    kind: str = "default"
    theta: float = 10000.0
    original_length: int = 0
    factor: float = 1.0
    interleaved: bool = False  # neighbouring elements turn together, and not the two halves
    # Llama 3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # YaRN
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # LongRoPE
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    growth: float = 0.0  # all is multiplied by `1 + growth * ln(1 + position // original_length)`
    # M-RoPE: how many pairs turn by a token's time, by its row in an image, and by its column.
    sections: tuple[int, ...] = ()
    sections_alternate: bool = False  # pairs take the axes in turn, and not in three runs

    @property
    def axes(self) -> tuple[int, ...]:
        """For each pair that turns: 0 for time, 1 for rows and 2 for columns."""
        pairs, sections = range(self.size // 2), self.sections
        if self.sections_alternate:
            return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)
        return tuple(sum(pair >= end for end in accumulate(sections)) for pair in pairs)

    @property
    def paired(self) -> int:
        """How many first elements form pairs. Proportional rope turns only its fastest pairs."""
        return self.head_dim if self.kind == "proportional" else self.size

    @property
    def magnitude(self) -> float:
        """What multiplies the cosines and sines."""
        if self.kind not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.kind == "longrope":
            return math.sqrt(1 + log(max(self.factor, 1)) / log(max(self.original_length, 2)))
        growth = 0.1 * log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth

    def factors(self, context: int) -> tuple[float, ...]:
        """LongRoPE's, by the server's context: switching in mid-answer would void the cache."""
        return self.long_factor if context > self.original_length else self.short_factor


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps for each token."""

    heads: int
    kv_heads: int
    head_dim: int
    latent: int = 0  # MLA: there are only keys, and this many of a key's elements are its value
    window: int | None = None  # in tokens
    part: int = 0  # tells apart the groups of windowed layers that are alike
    chosen: int = 0  # sparse MLA: the most keys that a row attends to

    @property
    def group(self) -> "CacheSpec":
        """The group that it is in where all blocks are kept."""
        return replace(self, window=None)

    @property
    def values_per_token(self) -> int:
        return self.kv_heads * self.head_dim * (1 if self.latent else 2)

    def of_rank(self, ranks: int) -> "CacheSpec":
        """With one rank's heads. Ranks that outnumber the kv heads each have a copy of one."""
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))


@dataclass(frozen=True)
class StateSpec:
    """What a recurrent layer keeps for a whole sequence, in float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    delta_rule: bool = True  # false for Mamba-2

    @property
    def channels(self) -> int:
        """Of its convolution: the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def values(self) -> int:
        matrices = self.value_heads * self.key_dim * self.value_dim
        return matrices + self.channels * (self.conv_width - 1)

    def of_rank(self, ranks: int) -> "StateSpec":
        key_heads = max(1, self.key_heads // ranks)
        return replace(self, key_heads=key_heads, value_heads=self.value_heads // ranks)


@dataclass(frozen=True)
class CachePlace:
    """Where a layer's cache is: a group, and its number among that group's layers."""

    group: CacheSpec | StateSpec
    index: int


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention."""

    cache: CacheSpec
    rope: RopeSpec
    scale: float
    query: LinearSpec
    key: LinearSpec
    value: LinearSpec
    output: LinearSpec
    qk_norms: tuple[NormSpec, NormSpec] | None = None  # of each head, or of all heads together
    shares: int | None = None  # the earlier layer whose keys and values it reads; it stores none
    value_norm_eps: float | None = None  # set if, beside `qk_norms`, values have one with no weight
    sinks: str | None = None  # the whole name of a tensor; see `Attention.attend`
    gate: LinearSpec | None = None  # its sigmoid multiplies the heads' results
    query_rope: RopeSpec | None = None  # a second one, for the queries alone

    @property
    def weights(self) -> int:
        own = (self.key, self.value) if self.shares is None else ()
        return sum(each.weights for each in (self.query, *own, self.gate, self.output) if each)


@dataclass(frozen=True)
class IndexerSpec:
    """Chooses the keys of sparse MLA; see `SparseAttention`. Its key follows MLA's in the cache."""

    rope: RopeSpec  # attention's, though it may pair other elements
    query: LinearSpec  # of the low-rank query
    key: LinearSpec
    key_norm: LayerNormSpec
    head_weights: LinearSpec


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Multi-head latent attention. A head's key is `nope_dim` from the latent, then rope's part."""

    cache: CacheSpec
    rope: RopeSpec
    scale: float
    nope_dim: int
    value_dim: int
    query_down: tuple[LinearSpec, NormSpec] | None  # None: `query` reads the hidden state
    query: LinearSpec
    kv_down: LinearSpec
    kv_norm: NormSpec
    kv_up: LinearSpec
    output: LinearSpec
    indexer: IndexerSpec | None = None  # a sparse layer with none takes the last one's choice
    shares: None = None

    @property
    def matrices(self) -> tuple[LinearSpec, ...]:
        its = self.indexer
        indexing = (its.query, its.key, its.head_weights) if its else ()
        down = (self.query_down or ())[:1]
        return self.query, self.kv_down, self.kv_up, self.output, *down, *indexing

    @property
    def weights(self) -> int:
        """`kv_up` counts twice, as it is held in the absorbed form too."""
        return sum(each.weights for each in (*self.matrices, self.kv_up))


@dataclass(frozen=True)
class RecurrentSpec:
    """A layer that keeps a state, in place of attention; see `Recurrence`."""

    cache: StateSpec
    query: LinearSpec
    key: LinearSpec
    value: LinearSpec
    gate: LinearSpec
    step: LinearSpec
    output: LinearSpec
    norm: NormSpec
    # The whole names of tensors:
    convolution: str
    log_rates: str
    step_bias: str
    rope: None = None
    shares: None = None

    @property
    def convolved(self) -> tuple[LinearSpec, ...]:
        """In the order of the stored convolution's channels."""
        return self.query, self.key, self.value

    @property
    def matrices(self) -> tuple[LinearSpec, ...]:
        return tuple(each for each in vars(self).values() if isinstance(each, LinearSpec))

    @property
    def weights(self) -> int:
        return sum(each.weights for each in self.matrices)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    """A gated delta net. Its norm is of each head's result."""

    beta: LinearSpec


@dataclass(frozen=True, kw_only=True)
class MambaSpec(RecurrentSpec):
    """Mamba-2. Its groups are the key heads, and its norm is of each group's results."""

    convolution_bias: str | None
    skip: str

    @property
    def convolved(self) -> tuple[LinearSpec, ...]:
        return self.value, self.key, self.query


@dataclass(frozen=True)
class Clamped:
    """gpt-oss's activation; see `Kernels.gated_clamped`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class MlpSpec:
    """`down(activation(gate(x)) * up(x))`, or with no gate, `down(activation(up(x)))`."""

    activation: str | Clamped  # silu or gelu; with no gate, see `Kernels.activate`
    gate: LinearSpec | None
    up: LinearSpec
    down: LinearSpec

    @property
    def first(self) -> tuple[LinearSpec, ...]:
        """The matrices before the activation."""
        return (self.gate, self.up) if self.gate else (self.up,)

    def weights_read(self, rows: float) -> float:
        return sum(each.weights for each in (*self.first, self.down))


@dataclass(frozen=True)
class ExpertNorms:
    """Gemma 4's. The shared expert, the routed ones and the router each normalise x apart."""

    before_shared: NormSpec
    after_shared: NormSpec
    before_routed: NormSpec
    after_routed: NormSpec
    router_scale: str  # the whole name of the router's norm's weight, less its `size ** -0.5`


@dataclass(frozen=True)
class ExpertsSpec:
    """Routed experts. In the names of `expert`, `{}` stands for an expert's number."""

    router: LinearSpec
    expert: MlpSpec
    top_k: int
    shared: MlpSpec | None = None
    shared_gate: LinearSpec | None = None  # its one output's sigmoid multiplies that one's result
    router_bias: str | None = None  # the whole name of a tensor that biases the choice alone
    expert_scales: str | None = None  # the same, of one that multiplies each expert's result
    norms: ExpertNorms | None = None
    latent: tuple[LinearSpec, LinearSpec] | None = None  # before all routed experts, and after
    # As in draftmesh_kernels.Routing:
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    sigmoid: bool = False
    scale: float = 1.0

    @property
    def count(self) -> int:
        return self.router.outputs

    def weights_read(self, rows: float) -> float:
        """If each row chose its experts at random."""
        active = self.count * (1 - (1 - self.top_k / self.count) ** rows)
        shared = self.shared.weights_read(rows) if self.shared else 0
        latent = sum(each.weights for each in self.latent or ())
        return float(active * self.expert.weights_read(rows) + shared + latent)


@dataclass(frozen=True)
class PerLayerSpec:
    """Per-layer embeddings. A row of `table` has a token's for all layers, each of `norm.size`."""

    table: LinearSpec
    projection: LinearSpec  # of the ordinary embedding, to as many
    norm: NormSpec


@dataclass(frozen=True)
class LayerEmbeddingSpec:
    """Adds `norm(up(activation(gate(x)) * embedding))` to x, with the layer's own embedding."""

    activation: str
    gate: LinearSpec
    up: LinearSpec
    norm: NormSpec


@dataclass(frozen=True)
class LayerSpec:
    """Attention, then an MLP. Each adds `residual_scale * after(block(before(x)))` to x."""

    attention: AttentionSpec | LatentAttentionSpec | RecurrentSpec | None
    mlp: MlpSpec | ExpertsSpec | None
    before_attention: NormSpec | None = None
    after_attention: NormSpec | None = None
    before_mlp: NormSpec | None = None
    after_mlp: NormSpec | None = None
    residual_scale: float = 1.0
    embedding: LayerEmbeddingSpec | None = None  # follows the MLP
    output_scale: str | None = None  # the whole name of a tensor of one factor, for the result

    def weights_read(self, rows: float = float("inf")) -> float:
        """By a pass over that many rows. By default, all that it has."""
        embedding = 2 * self.embedding.gate.weights if self.embedding else 0
        attention = self.attention.weights if self.attention else 0
        return attention + (self.mlp.weights_read(rows) if self.mlp else 0) + embedding


@dataclass(frozen=True)
class Storage:
    """How a checkpoint holds its matrices. A matrix's own tensors say the rest."""

    method: str  # awq, compressed-tensors, fp8, gguf, gptq, gptq_v2 or mxfp4
    bits: float  # that a weight takes in memory, about
    group: int = 0  # inputs that share a scale, if all matrices agree
    fp8_block: tuple[int, ...] = ()  # the rows and columns of fp8 weights that share a scale


class NumberFormats:
    """What the config of any model says of the types of its weights."""

    stored_as_float32: bool
    storage: Storage | None

    def resolve_dtype(self, dtype: str) -> str:
        if dtype != "auto":
            return dtype
        return "float32" if self.stored_as_float32 else "bfloat16"

    def bytes_per_weight(self, dtype: str, quantization: str = "none") -> float:
        """In the layers, on a CPU."""
        floats = _ROUNDED_BYTES.get(quantization, DTYPE_BYTES[self.resolve_dtype(dtype)])
        if not self.storage:
            return floats
        return (
            floats if self.storage.bits >= 16 and quantization != "none" else self.storage.bits / 8
        )


@dataclass(frozen=True)
class ModelConfig(NumberFormats):
    vocab_size: int
    hidden_size: int
    max_length: int
    layers: tuple[LayerSpec, ...]
    last_norm: NormSpec
    tied_embeddings: bool
    stored_as_float32: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    per_layer: PerLayerSpec | None = None
    mtp_layer: LayerSpec | None = None  # one that config.json claims to follow the last
    storage: Storage | None = None  # None for plain floats

    def weights_read(self, rows: float) -> float:
        """How many weights a pass over that many rows is expected to read."""
        layers = sum(layer.weights_read(rows) for layer in self.layers)
        projection = self.per_layer.projection.weights if self.per_layer else 0
        return layers + projection + self.vocab_size * self.hidden_size

    def weight_bytes(self, dtype: str, quantization: str = "none") -> int:
        layers = sum(layer.weights_read() for layer in self.layers)
        tokens = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        if self.per_layer:
            layers += self.per_layer.projection.weights
            tokens += self.per_layer.table.weights
        # Of the quantised files, only GGUF ones round their embeddings.
        like = (
            self if self.storage and self.storage.method == "gguf" else replace(self, storage=None)
        )
        each = like.bytes_per_weight(dtype, quantization.replace("int4", "int8"))
        return round(layers * self.bytes_per_weight(dtype, quantization) + tokens * each)

    def attentions(self) -> dict[int, AttentionSpec | LatentAttentionSpec | RecurrentSpec]:
        """By the number of each layer that has one."""
        return {n: layer.attention for n, layer in enumerate(self.layers) if layer.attention}

    def ropes(self) -> list[RopeSpec]:
        """Each one that a layer uses, once."""
        specs = self.attentions().values()
        ropes = [spec.rope for spec in specs]
        ropes += [spec.query_rope for spec in specs if isinstance(spec, AttentionSpec)]
        return [rope for rope in dict.fromkeys(ropes) if rope]

    def cache_places(self) -> dict[int, CachePlace]:
        """By layer. Layers that keep every token share a block, side by side.

        Windowed layers form groups that each fill another such block. Where all layers have a
        window, they keep every token, as a prefix is found by its whole chain of blocks.
        """
        caches = [spec.cache for spec in self.attentions().values() if spec.shares is None]
        paged = [cache for cache in caches if isinstance(cache, CacheSpec)]
        sliding = {cache for cache in paged if cache.window and cache.window < self.max_length}
        room = sum(cache.values_per_token for cache in paged if cache not in sliding)
        counts: Counter[CacheSpec | StateSpec] = Counter()
        places: dict[int, CachePlace] = {}
        for number, spec in self.attentions().items():
            kind: CacheSpec | StateSpec = spec.cache
            if spec.shares is not None:
                places[number] = places[spec.shares]
                continue
            if isinstance(kind, CacheSpec) and room and kind in sliding:
                part, index = divmod(counts[kind], max(1, room // kind.values_per_token))
                places[number] = CachePlace(replace(kind, part=part), index)
            else:
                kind = kind.group if isinstance(kind, CacheSpec) else kind
                places[number] = CachePlace(kind, counts[kind])
            counts[kind] += 1
        return places

    def cache_groups(self) -> Counter[CacheSpec]:
        """Each paged group's number of layers. Those with a window give back old blocks."""
        places = dict.fromkeys(self.cache_places().values())
        return Counter(place.group for place in places if isinstance(place.group, CacheSpec))

    def state_groups(self) -> Counter[StateSpec]:
        """The number of recurrent layers. They are all alike."""
        places = self.cache_places().values()
        return Counter(place.group for place in places if isinstance(place.group, StateSpec))

    def kv_bytes_per_token(self, dtype: str, ranks: int = 1) -> int:
        """With no window, on each of the ranks that split the heads."""
        groups = self.cache_groups().items()
        values = sum(layers * group.of_rank(ranks).values_per_token for group, layers in groups)
        return values * DTYPE_BYTES[self.resolve_dtype(dtype)]

    def state_bytes(self, ranks: int = 1) -> int:
        """Of one sequence's recurrent state, on each of those ranks."""
        groups = self.state_groups().items()
        return 4 * sum(layers * group.of_rank(ranks).values for group, layers in groups)
