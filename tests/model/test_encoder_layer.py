"""The encoder's layer agrees with transformers' layers, in pieces of any size."""

import pytest
import torch
from torch.testing import assert_close
from transformers import BertConfig, Gemma4VisionConfig
from transformers.models.bert.modeling_bert import BertLayer
from transformers.models.gemma4.modeling_gemma4 import Gemma4VisionEncoderLayer

import draftmesh_kernels
from draftmesh.model.encoder_spec import BlockNorms, EncoderAttentionSpec, EncoderLayerSpec
from draftmesh.model.layers.encoder import EncoderLayer, finish
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.reader import HeldWeights

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3}
LENGTHS = [5, 21]


def bert():
    layer = BertLayer(BertConfig(**SIZES, attn_implementation="eager"))
    names = ("self.query", "self.key", "self.value", "output.dense")
    matrices = [LinearSpec(f"attention.{name}", 24, 24, True) for name in names]
    up, down = (
        LinearSpec("intermediate.dense", 40, 24, True),
        LinearSpec("output.dense", 24, 40, True),
    )
    spec = EncoderLayerSpec(
        EncoderAttentionSpec(3, 3, 8, 8**-0.5, *matrices),
        MlpSpec("gelu_erf", None, up, down),
        BlockNorms(of_sum=LayerNormSpec("attention.output.LayerNorm", 24, 1e-12)),
        BlockNorms(of_sum=LayerNormSpec("output.LayerNorm", 24, 1e-12)),
    )
    return layer, spec, None, lambda x, _: layer(x)


def gemma4():
    config = Gemma4VisionConfig(
        **SIZES, num_key_value_heads=1, head_dim=8, use_clipped_linears=True
    )
    config._attn_implementation = "eager"
    layer = Gemma4VisionEncoderLayer(config, 0)
    for name, bound in layer.named_buffers():
        bound.fill_((torch.rand(()) + 0.5) * (-1 if name.endswith("min") else 1))

    def linear(name, outputs=24, inputs=24):
        return LinearSpec(f"{name}_proj.linear", outputs, inputs)

    def norms(*names, size=24):
        return tuple(NormSpec(name, size, 1e-6) for name in names)

    attention = EncoderAttentionSpec(
        *(3, 1, 8, 1.0),
        *(linear(f"self_attn.{n}", 8 if n in "kv" else 24) for n in "qkvo"),
        qk_norms=norms("self_attn.q_norm", "self_attn.k_norm", size=8),
        value_norm_eps=1e-6,
        head_order=(0, 1, 4, 5, 2, 3, 6, 7),
    )
    spec = EncoderLayerSpec(
        attention,
        MlpSpec("gelu", linear("mlp.gate", 40), linear("mlp.up", 40), linear("mlp.down", 24, 40)),
        BlockNorms(*norms("input_layernorm", "post_attention_layernorm")),
        BlockNorms(*norms("pre_feedforward_layernorm", "post_feedforward_layernorm")),
        clipped=True,
    )
    angles = torch.randn(sum(LENGTHS), 4)

    def run(x, rows):
        own = angles[None, rows][..., [0, 1, 0, 1, 2, 3, 2, 3]]
        return layer(x, (own.cos(), own.sin()), position_ids=torch.zeros(1, x.shape[1], 2))

    return layer, spec, torch.cat([angles.cos(), angles.sin()], 1), run


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", [bert, gemma4])
@torch.no_grad()
def test_a_layer_agrees_with_transformers(family, kernels):
    torch.manual_seed(0)
    theirs, spec, rotations, run = family()
    for parameter in theirs.eval().parameters():
        parameter.normal_(std=0.4)
    settings = Settings(draftmesh_kernels.load(kernels, 1), "float32", "float32")
    layer = EncoderLayer(spec, Loader(HeldWeights("layer", theirs.state_dict()), settings))
    x = torch.randn(sum(LENGTHS), 24)
    y = layer(x, LENGTHS, rotations)
    expected = [run(x[None, rows], rows)[0] for rows in (slice(5), slice(5, None))]
    assert_close(y, torch.cat(expected), atol=2e-5, rtol=1e-4)
    assert len(list(layer.pieces(x, LENGTHS, rotations, rows=7))) == 8
    if kernels == "auto":
        assert torch.equal(finish(layer.pieces(x, LENGTHS, rotations, rows=7)), y)
