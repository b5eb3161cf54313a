"""DeepSpec's heads against its own code. `make test-deepspec` puts a checkout on the path."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.testing import assert_close

from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.dflash import block_logits
from support.families import GEMMA4_LARGE
from support.models import head_logits, load

pytestmark = pytest.mark.slow
TOKENS = torch.randint(3, VOCAB_SIZE, (30,), generator=torch.Generator().manual_seed(0))
TAPS = [0, 1, 3, 4, 6]
TARGETS = {
    "qwen3": {"family": "Qwen3", "head_dim": 16},
    "gemma4": GEMMA4_LARGE
    | {"family": "Gemma4Text", "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
    | {"layer_types": GEMMA4_LARGE["layer_types"] * 4},
}


class Arguments(dict):
    __getattr__ = dict.__getitem__


@pytest.fixture(autouse=True)
def older_rope(monkeypatch):
    """DeepSpec is written for a release of transformers in which it took a `layer_type`."""
    for method in ("dspark", "eagle3"):
        module = import_module(f"deepspec.modeling.{method}.gemma4.modeling")
        rope = module.Gemma4TextRotaryEmbedding
        monkeypatch.setattr(module, rope.__name__, lambda config, rope=rope, **_: rope(config))


@pytest.fixture(scope="module", params=TARGETS)
def model(request, tmp_path_factory):
    settings = TARGETS[request.param] | {"num_hidden_layers": 8}
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), **settings, dtype=torch.float32)
    main = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        hidden = main(TOKENS[None, :-1], output_hidden_states=True).hidden_states
    features = torch.cat([hidden[tap + 1] for tap in TAPS], 2)
    return SimpleNamespace(family=request.param, folder=folder, main=main, features=features)


def saved_head(model, method, folder, **arguments):
    """With the target's embeddings and output layer, as its trainer leaves them."""
    modeling, config = import_module("deepspec.modeling"), model.main.config
    layers = import_module(f"deepspec.modeling.{method.lower()}.{model.family}.config")
    if model.family == "gemma4":  # DeepSpec is written for the published config's keys
        own = {key: value for key, value in config.to_dict().items() if key != "per_layer_config"}
        text = transformers.Gemma4TextConfig(**own | {"head_dim": 32, "per_layer_config": {}})
        text.global_head_dim, text.num_global_key_value_heads = 32, 1
        config = SimpleNamespace(model_type="gemma4", text_config=text)
    arguments = Arguments(arguments, target_layer_ids=TAPS)
    config = layers.build_draft_config(target_config=config, model_args=arguments)
    config._attn_implementation = "sdpa"
    head = getattr(modeling, f"{model.family.title()}{method}Model")(config).eval()
    torch.manual_seed(0)
    for tensor in head.state_dict().values():
        tensor.copy_(0.15 * torch.randn_like(tensor) + (tensor.dim() == 1))
    head.initialize_embeddings_and_head(
        embed_tokens=model.main.get_input_embeddings(), lm_head=model.main.lm_head
    )
    head.save_pretrained(folder)
    return head


@pytest.mark.parametrize("rank", [16, 0])
@torch.no_grad()
def test_dspark_and_its_dflash(model, tmp_path, rank):
    head = saved_head(
        model,
        "DSpark",
        tmp_path,
        num_draft_layers=2,
        block_size=5,
        mask_token_id=4,
        num_anchors=8,
        markov_rank=rank,
        markov_head_type="vanilla",
        confidence_head_alpha=float(bool(rank)),
        confidence_head_with_markov=True,
    )
    states = head._forward_backbone(
        target_hidden_states=model.features,
        noise_embedding=head.embed_tokens(torch.tensor([[TOKENS[-1], 4, 4, 4, 4]])),
        position_ids=torch.arange(len(TOKENS) + 4)[None],
        is_causal=False,
    )
    guesses, expected = head.sample_draft_tokens(
        head.compute_logits(states), first_prev_token_ids=TOKENS[-1:], hidden_states=states
    )
    loaded = load(model.folder, drafter=f"dspark:{tmp_path}")
    assert loaded.head.config.kind == ("dspark" if rank else "dflash")
    logits = block_logits(loaded, TOKENS.tolist(), guesses=guesses[0].tolist())
    assert_close(logits, expected[0], atol=2e-4, rtol=0)


@torch.no_grad()
def test_eagle3(model, tmp_path):
    training = {"ttt_length": 3, "step_loss_decay": 0.8, "target_model_name_or_path": "model"}
    head = saved_head(model, "Eagle3", tmp_path, draft_num_hidden_layers=1, **training)
    expected = head(model.features, TOKENS[None, 1:], return_logits=True).draft_logits[0]
    logits = head_logits(load(model.folder, drafter=f"eagle3:{tmp_path}"), TOKENS.tolist())
    assert_close(logits, expected, atol=2e-4, rtol=0)
