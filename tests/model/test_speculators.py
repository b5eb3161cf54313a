"""Heads against `speculators` and z-lab's `dflash`, which `make test-speculators` installs."""

import sys
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from support import dflash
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


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("one\ntwo\nthree\nfour\n")
    return path


def about(speculators, model, algorithm):
    return speculators.SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[{"proposal_type": "greedy"}],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=str(model), architectures=[]),
    )


def save_random(head, folder):
    torch.manual_seed(0)
    if head.use_draft_vocab:
        kept = torch.randperm(VOCAB_SIZE)[:100].sort().values
        head.load_vocab_mappings(
            torch.zeros(VOCAB_SIZE, dtype=torch.bool).index_fill(0, kept, True),
            kept - torch.arange(100),
        )
    for parameter in head.parameters():
        parameter.data = 0.15 * torch.randn_like(parameter) + (parameter.dim() == 1)
    head.save_pretrained(folder)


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
    windows, settings = (settings, {}) if "sliding_window" in settings else ({}, settings)
    block = getattr(transformers, f"{family}Config")(
        **SIZES | windows | {"num_hidden_layers": layers, "head_dim": 16}
    )
    head = speculators.Eagle3DraftModel(
        speculators.Eagle3SpeculatorConfig(
            transformer_layer_config=block,
            speculators_config=about(speculators, model, "eagle3"),
            **{"draft_vocab_size": 100} | settings,
        )
    )
    save_random(head, tmp_path)
    # In training, speculators keeps a deeper guess's window where its root had it. Ours slides on.
    assert_same_logits(speculators, model, tmp_path, depths=1 if "layer_types" in windows else 3)


def test_a_head_that_we_trained(speculators, model, prompts, tmp_path):
    train_head(model, prompts, tmp_path / "head", "--kind=eagle3", "--steps=3")
    # Without this tensor, the comparison passes or fails by what its memory happens to hold.
    assert "embed_tokens.weight" in load_file(tmp_path / "head" / "model.safetensors")
    assert_same_logits(speculators, model, tmp_path / "head")


@torch.no_grad()
def assert_same_blocks(
    speculators, model, folder, ours=None, anchors=(1, 15, 16, 30), kind="DFlash"
):
    """`ours` is the same head in another format."""
    config = getattr(speculators.models, f"{kind}SpeculatorConfig").from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = getattr(speculators.models, f"{kind}DraftModel").from_pretrained(
        folder, config=config, dtype=torch.float32
    )
    main = transformers.AutoModelForCausalLM.from_pretrained(model)
    hidden = main(TOKENS[None], output_hidden_states=True).hidden_states
    features = torch.cat([hidden[tap] for tap in theirs.target_layer_ids], 2)
    chosen = torch.zeros(len(TOKENS)).index_fill(0, torch.tensor(anchors), 1)[None]
    states, logits, *_, places = theirs._backbone_forward(
        features, TOKENS[None], chosen, hidden[-1], 0 * TOKENS[None], max_anchors=len(anchors)
    )
    tokens = torch.arange(logits.shape[2]) + (0 if theirs.d2t is None else theirs.d2t)
    previous = TOKENS[places - int(not config.sample_from_anchor)][None]
    if kind == "DSpark":
        logits += theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
    if kind == "DFlash2":
        leading, scores = theirs.candidate_selector.select(logits, states, previous)
        logits = torch.full_like(logits, -torch.inf).scatter(2, leading, scores)

    loaded, text = load(model, drafter=f"dflash:{ours or folder}"), TOKENS.tolist()
    for anchor, block in zip(anchors, logits[0].split(config.block_size), strict=True):
        expected = block if config.sample_from_anchor else block[1:]
        guesses = dflash.block_logits(loaded, text[: anchor + 1], guesses=text[anchor + 1 :])
        assert_close(guesses[:, tokens], expected, atol=1e-4, rtol=0)
        assert guesses.isfinite().sum() == expected.isfinite().sum()


def windowed(window):
    kinds = ["sliding_attention", "full_attention"]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        ({}, {}),
        ({"attention_bias": True}, {"draft_vocab_size": VOCAB_SIZE, "sample_from_anchor": True}),
        (windowed(7), {"sliding_window_non_causal": True}),
        # In training, speculators keeps a causal row's window where the anchor has it. Ours slides
        # on, as vLLM's does, so this one is wider than the text.
        (windowed(40), {}),
    ],
)
def test_a_dflash_head_that_speculators_wrote(speculators, model, tmp_path, layers, settings):
    config = speculators.DFlashSpeculatorConfig(
        transformer_layer_config=transformers.Qwen3Config(**SIZES, **layers, head_dim=16),
        speculators_config=about(speculators, model, "dflash"),
        aux_hidden_state_layer_ids=[1, 3, 4, 7],
        mask_token_id=5,
        **{"draft_vocab_size": 100} | settings,
    )
    save_random(speculators.DFlashDraftModel(config), tmp_path)
    assert_same_blocks(speculators, model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "layers", "settings"),
    [
        ("DFlash2", {}, {"selector_rank": 24}),
        ("DFlash2", windowed(7), {"conv_kernel_size": 3, "sample_from_anchor": True}),
        ("DSpark", {}, {"markov_rank": 24}),
        ("DSpark", {}, {"draft_vocab_size": 100, "sample_from_anchor": False}),
    ],
)
def test_dflash2_and_dspark_as_speculators_writes_them(
    speculators, model, tmp_path, kind, layers, settings
):
    config = getattr(speculators.models, f"{kind}SpeculatorConfig")(
        transformer_layer_config=transformers.Qwen3Config(**SIZES, **layers, head_dim=16),
        speculators_config=about(speculators, model, kind.lower()),
        aux_hidden_state_layer_ids=[1, 3, 4, 7],
        mask_token_id=5,
        **{"draft_vocab_size": VOCAB_SIZE} | settings,
    )
    save_random(getattr(speculators.models, f"{kind}DraftModel")(config), tmp_path)
    assert_same_blocks(speculators, model, tmp_path, kind=kind)


@pytest.mark.parametrize(
    "own", [{}, {"output_multiplier": 2, "final_logit_softcapping": 3, "input_embedding_scale": 4}]
)
@torch.no_grad()
def test_dflash2_as_its_authors_run_it(model, tmp_path, own):
    from dflash.model import DFlash2DraftModel, extract_context_feature

    settings = dflash.DFLASH2 | {"own": dflash.DFLASH2["own"] | own, "num_target_layers": 8}
    folder = dflash.write_head(tmp_path, taps=[1, 3, 5], **settings)
    theirs = DFlash2DraftModel.from_pretrained(folder)
    main = transformers.AutoModelForCausalLM.from_pretrained(model)
    hidden = main(TOKENS[None, :-1], output_hidden_states=True).hidden_states
    block = torch.tensor([[TOKENS[-1], *[dflash.MASK] * (dflash.BLOCK - 1)]])
    states = theirs(
        torch.arange(len(TOKENS) + dflash.BLOCK - 1)[None],
        noise_embedding=main.model.embed_tokens(block) * own.get("input_embedding_scale", 1),
        target_hidden=extract_context_feature(hidden, theirs.target_layer_ids),
    )[:, 1:]
    [guesses], [leading], [shares] = theirs.propose(states, TOKENS[-1:], main.lm_head, 1.0)

    loaded = load(model, drafter=f"dflash:{folder}")
    logits = dflash.block_logits(loaded, TOKENS.tolist(), guesses=guesses.tolist())
    assert_close(logits.softmax(1).gather(1, leading), shares, atol=1e-5, rtol=0)


def test_a_head_in_z_labs_format_is_what_speculators_converts_it_to(speculators, model, tmp_path):
    from speculators.convert.dflash.converter import DFlashConverter

    original = dflash.write_head(tmp_path / "original", taps=[1, 3, 5])
    DFlashConverter().convert(original, tmp_path / "converted", str(model), validate=False)
    assert_same_blocks(speculators, model, tmp_path / "converted", original)


def test_a_dflash_head_that_we_trained(speculators, model, prompts, tmp_path):
    train_head(model, prompts, tmp_path, "--kind=dflash", "--steps=3")
    assert_same_blocks(speculators, model, tmp_path)
