"""An embedding model or a reranker as plain data, named as in `spec.py`. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from draftmesh.model.encoder_spec import EncoderLayerSpec
from draftmesh.model.spec import LayerNormSpec, LinearSpec, NumberFormats, Storage


@dataclass(frozen=True)
class EncoderConfig(NumberFormats):
    """A text encoder. Its input is the sum of a row of each table."""

    hidden_size: int
    max_length: int
    tokens: LinearSpec
    positions: LinearSpec
    segments: LinearSpec
    first_norm: LayerNormSpec
    layers: tuple[EncoderLayerSpec, ...]
    stored_as_float32: bool
    storage: Storage | None = None
    padding_token: int | None = None  # RoBERTa's, whose id is also the position before the first

    @property
    def vocab_size(self) -> int:
        return self.tokens.outputs

    def weight_bytes(self, dtype: str, quantization: str = "none") -> int:
        weights = sum(table.weights for table in (self.tokens, self.positions, self.segments))
        weights += sum(layer.weights for layer in self.layers)
        return round(weights * self.bytes_per_weight(dtype, quantization))


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer that follows the pooling."""

    matrix: LinearSpec
    tanh: bool = False
    file: str | None = None  # set if it has one of its own
    # Set if it has one output: the first of these rows' products, less the second's.
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class PoolingSpec:
    """From a text's hidden states to its vector or its score."""

    modes: tuple[str, ...]  # sentence-transformers' names. Their results lie side by side.
    size: int  # of a vector, or 1
    dense: tuple[DenseSpec, ...] = ()
    scores: bool = False  # a reranker, which reads a query and a document together
    activation: bool = False  # by default a vector gets the length 1, or a score a sigmoid
    dimensions: int = 0  # by default a vector keeps that many first elements; 0 is all


@dataclass(frozen=True)
class InputSpec:
    """From a text to its tokens."""

    max_tokens: int  # a longer text is cut
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one goes before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    end_token: int | None = None  # set if the tokenizer does not add it itself
    templated: bool = False  # the chat template renders each text, or pair
    template_variables: Mapping[str, object] = field(default_factory=dict)
