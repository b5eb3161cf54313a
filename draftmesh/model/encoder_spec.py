"""An encoder's layers as plain data, named as in `spec.py`. Needs no torch."""

from dataclasses import dataclass

from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec


@dataclass(frozen=True)
class BlockNorms:
    """`of_sum(x + after(block(before(x))))`."""

    before: LayerNormSpec | NormSpec | None = None
    after: LayerNormSpec | NormSpec | None = None
    of_sum: LayerNormSpec | NormSpec | None = None


@dataclass(frozen=True)
class EncoderAttentionSpec:
    """Each row attends to all rows of its sequence."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    query: LinearSpec
    key: LinearSpec
    value: LinearSpec
    output: LinearSpec
    qk_norms: tuple[NormSpec, NormSpec] | None = None  # of each head
    value_norm_eps: float | None = None  # set if, beside `qk_norms`, values have one with no weight
    head_order: tuple[int, ...] = ()  # as in `layers.rope.head_order`; by default, as stored

    @property
    def weights(self) -> int:
        return sum(each.weights for each in (self.query, self.key, self.value, self.output))


@dataclass(frozen=True)
class EncoderLayerSpec:
    attention: EncoderAttentionSpec
    mlp: MlpSpec
    attention_norms: BlockNorms
    mlp_norms: BlockNorms
    # Each matrix's inputs and outputs are clamped, to bounds in the module that holds it.
    clipped: bool = False

    @property
    def weights(self) -> int:
        return self.attention.weights + int(self.mlp.weights_read(1))
