"""EAGLE-3 heads against the `speculators` package, which `make test-speculators` installs."""

import sys
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from support.checkpoints import SIZES, VOCAB_SIZE, write_checkpoint
from support.models import head_logits, load
from support.training import train_head

pytestmark = pytest.mark.slow
TOKENS = torch.randint(3, VOCAB_SIZE, (40,), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def speculators():
    for name in ("datasets", "hs_connectors"):  # for its data loaders, which are not installed
        sys.modules[name] = MagicMock(__spec__=None)
    import speculators

    return speculators


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("model"), num_hidden_layers=8, dtype=torch.float32
    )


@torch.no_grad()
def assert_same_logits(speculators, model, folder, depths=3):
    config = speculators.Eagle3SpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.Eagle3DraftModel.from_pretrained(
        folder, config=config, dtype=torch.float32
    )
    main = transformers.AutoModelForCausalLM.from_pretrained(model)
    hidden = main(TOKENS[None], output_hidden_states=True).hidden_states
    features = torch.cat([hidden[tap] for tap in theirs.target_layer_ids], 2)
    by_depth = []
    theirs.lm_head.register_forward_hook(lambda _, __, logits: by_depth.append(logits[0]))
    with torch.compiler.set_stance("force_eager"):
        theirs(
            features[:, :-1], TOKENS[None, 1:], torch.zeros(1, 39, dtype=torch.long), ttt_steps=3
        )
    expected = torch.cat([by_depth[0][:30], by_depth[1][29:30], by_depth[2][29:30]])[: 29 + depths]
    tokens = torch.arange(expected.shape[1]) + (0 if theirs.d2t is None else theirs.d2t)

    ours = head_logits(
        load(model, drafter=f"eagle3:{folder}"),
        TOKENS[:31].tolist(),
        TOKENS[31 : 30 + depths].tolist(),
    )
    assert_close(ours[:, tokens], expected, atol=1e-4, rtol=0)
    assert (ours > -torch.inf).sum() == expected.numel()


@pytest.mark.parametrize(
    ("family", "layers", "settings"),
    [
        ("Llama", 1, {}),
        ("Llama", 1, {"norm_before_residual": True, "draft_vocab_size": VOCAB_SIZE}),
        ("Qwen3", 1, {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 3, 4, 7]}),
        ("Llama", 2, {"fc_norm": True, "norm_output": True}),
        ("Llama", 2, {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}),
        ("Llama", 1, {"sliding_window": 7}),  # which speculators ignores without layer_types
    ],
)
def test_a_head_that_speculators_wrote(speculators, model, tmp_path, family, layers, settings):
    torch.manual_seed(0)
    windows, settings = (settings, {}) if "sliding_window" in settings else ({}, settings)
    block = getattr(transformers, f"{family}Config")(
        **SIZES | windows | {"num_hidden_layers": layers, "head_dim": 16}
    )
    about = speculators.SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[{"proposal_type": "greedy"}],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=str(model), architectures=[]),
    )
    head = speculators.Eagle3DraftModel(
        speculators.Eagle3SpeculatorConfig(
            transformer_layer_config=block,
            speculators_config=about,
            **{"draft_vocab_size": 100} | settings,
        )
    )
    if head.use_draft_vocab:
        kept = torch.randperm(VOCAB_SIZE)[:100].sort().values
        head.load_vocab_mappings(
            torch.zeros(VOCAB_SIZE, dtype=torch.bool).index_fill(0, kept, True),
            kept - torch.arange(100),
        )
    for parameter in head.parameters():
        parameter.data = 0.15 * torch.randn_like(parameter) + (parameter.dim() == 1)
    head.save_pretrained(tmp_path)
    # In training, speculators keeps a deeper guess's window where its root had it. Ours slides on.
    assert_same_logits(speculators, model, tmp_path, depths=1 if "layer_types" in windows else 3)


def test_a_head_that_we_trained(speculators, model, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\ntwo\nthree\nfour\n")
    train_head(model, prompts, tmp_path / "head", "--kind=eagle3", "--steps=3")
    # Without this tensor, the comparison passes or fails by what its memory happens to hold.
    assert "embed_tokens.weight" in load_file(tmp_path / "head" / "model.safetensors")
    assert_same_logits(speculators, model, tmp_path / "head")
