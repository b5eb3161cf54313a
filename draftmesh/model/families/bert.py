"""BERT and XLM-RoBERTa, the encoders behind most embedding models and rerankers."""

import math
import re

from draftmesh.model.encoder_spec import BlockNorms, EncoderAttentionSpec, EncoderLayerSpec
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.storage import read_storage
from draftmesh.model.pooling_spec import DenseSpec, EncoderConfig
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec

# By `model_type`: how its names in `architectures` start. All but BERT are RoBERTas.
ENCODERS = {
    "bert": "Bert",
    "camembert": "Camembert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
LAYERS = "encoder.layer"
# The heads of pretraining, and buffers that repeat the config.
UNUSED = re.compile(r"(pooler|cls|lm_head)\..*|embeddings\.(position|token_type)_ids")
_MAX_LAYERS = 1024
_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def encoder_type(fields: Fields) -> str | None:
    """None if it is no such encoder. Models with code of their own also call themselves `bert`."""
    name = str(fields.architecture())
    for model_type, start in ENCODERS.items():
        if re.fullmatch(f"{model_type}|{start}(Model|For[A-Z]\\w+)", name):
            return model_type
    return None


def tensor_name(stored: str) -> str:
    """As in a BertModel. The first checkpoints have TensorFlow's names for a norm's tensors."""
    name = re.sub(r"^(bert|roberta)\.", "", stored)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def encoder(fields: Fields) -> EncoderConfig:
    fields.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    inner, eps = fields.size("intermediate_size"), fields.number("layer_norm_eps", 1e-12)
    if hidden % heads:
        raise fields.invalid("num_attention_heads does not divide hidden_size")
    if (activation := fields.get("hidden_act", str, "gelu")) not in _ACTIVATIONS:
        raise fields.unsupported("hidden_act", activation)

    def linear(name: str, outputs: int = hidden, inputs: int = hidden) -> LinearSpec:
        return LinearSpec(name, outputs, inputs, bias=True)

    def table(name: str, rows: int) -> LinearSpec:
        return LinearSpec(f"embeddings.{name}_embeddings", rows, hidden)

    def norm(module: str) -> LayerNormSpec:
        return LayerNormSpec(f"{module}.LayerNorm", hidden, eps)

    query, key, value = (linear(f"attention.self.{name}") for name in ("query", "key", "value"))
    size, output = hidden // heads, linear("attention.output.dense")
    up, down = linear("intermediate.dense", inner), linear("output.dense", hidden, inner)
    layer = EncoderLayerSpec(
        EncoderAttentionSpec(heads, heads, size, 1 / math.sqrt(size), query, key, value, output),
        MlpSpec(_ACTIVATIONS[activation], None, up, down),
        BlockNorms(of_sum=norm("attention.output")),
        BlockNorms(of_sum=norm("output")),
    )
    if (count := fields.size("num_hidden_layers")) > _MAX_LAYERS:
        raise fields.invalid(f"num_hidden_layers is {count}")
    dtype = fields.get("dtype", str, fields.values.get("torch_dtype"))  # old files have neither
    positions = fields.size("max_position_embeddings")
    padding = None if encoder_type(fields) == "bert" else fields.count("pad_token_id", 1)
    if (max_length := positions if padding is None else positions - padding - 1) < 1:
        raise fields.invalid(f"pad_token_id is {padding}")
    return EncoderConfig(
        hidden_size=hidden,
        max_length=max_length,
        tokens=table("word", fields.size("vocab_size")),
        positions=table("position", positions),
        segments=table("token_type", fields.size("type_vocab_size", 2)),
        first_norm=norm("embeddings"),
        layers=(layer,) * count,
        stored_as_float32=dtype in ("float32", None),
        storage=read_storage(fields, ()),
        padding_token=padding,
    )


def classifier(fields: Fields) -> tuple[DenseSpec, ...]:
    """With one label, on the first token's state."""
    hidden, is_bert = fields.size("hidden_size"), encoder_type(fields) == "bert"
    first, last = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    return (
        DenseSpec(LinearSpec(first, hidden, hidden, bias=True), tanh=True),
        DenseSpec(LinearSpec(last, 1, hidden, bias=True)),
    )
