"""LoRA adapters: against PEFT, against themselves bit for bit, and bad ones."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.errors import DraftmeshError
from draftmesh_kernels import NO_ADAPTER, Span
from support.adapters import LLAMA, peft_logits, write_adapter
from support.checkpoints import VOCAB_SIZE, edit_json, write_checkpoint
from support.families import VARIANTS
from support.gguf_files import write_gguf
from support.models import BEST, features_of, load, logits_of
from support.quantized import store_quantized

TOKENS = torch.randint(VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
ENDS = [37, 38, 47]  # the first chunk is too long for a tape
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {r"0\.self_attn\.v_proj": 7, "v_proj": 2, "down_proj": 70},
    "alpha_pattern": {"q_proj": 11, r"^model\.layers\.1\.mlp\.up_proj": 2.5},
}
FEW = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "r": 9}
LATENT = ["kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
SHARED = [f"shared_experts.{name}_proj" for name in ("gate", "up", "down")]


@pytest.fixture(scope="module")
def three(target, tmp_path_factory):
    """Their ranks and modules differ."""
    folder, configs = tmp_path_factory.mktemp("adapters"), [{}, PATTERNS, FEW]
    return [write_adapter(target, folder / f"a{n}", n, **each) for n, each in enumerate(configs)]


@pytest.fixture
def adapter(three, tmp_path):
    return shutil.copytree(three[0], tmp_path / three[0].name)


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def distance(logits, expected):
    return (logits - expected).norm(dim=1).median() / expected.norm(dim=1).median()


def assert_batch_changes_nothing(model, adapters):
    """Prompts, then a token each, then a tree each, against each sequence alone."""
    blocks = range(4 * len(adapters))
    cache = model.passes.private_cache(len(blocks), 16, len(adapters))
    alone = [features_of(model, TOKENS, adapter=adapter) for adapter in adapters]
    for start, end, nodes, parents in [(0, 47, [], []), (47, 48, [], []), (48, 49, [5], [-1, -1])]:
        tokens = TOKENS[start:end] + (nodes + TOKENS[end : end + 1] if nodes else [])
        spans = [
            Span(blocks[4 * n :][:4], start, start + len(tokens), parents, adapter=adapter, state=n)
            for n, adapter in enumerate(adapters)
        ]
        rows = model.forward(tokens * len(spans), spans, cache).split(len(tokens))
        for actual, expected in zip(rows, alone, strict=True):
            assert torch.equal(actual[: end - start], expected[start:end])
            assert not nodes or torch.equal(actual[-1], expected[end])


@pytest.mark.parametrize("kernels", [BEST, "reference"])
def test_each_of_several_adapters_agrees_with_peft(target, three, kernels):
    model = load(target, kernels, adapters=three).model
    for number, folder in enumerate(three):
        expected = peft_logits(target, folder, TOKENS)
        assert (logits_of(model, TOKENS) - expected).abs().max() > 0.01
        assert_close(logits_of(model, TOKENS, ENDS, number), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("variant", "modules", "settings"),
    [
        ("llama-biases", "all-linear", {}),
        ("phi4-mini", "all-linear", {"max_model_len": 64}),  # fused, and its heads are reordered
        ("gemma3", "all-linear", {}),
        ("gemma3-multimodal", LLAMA, {}),  # which names some of the image encoder's too
        ("gemma4-small", "all-linear", {}),
        ("gemma4-unified", "all-linear", {}),
        ("olmo2", "all-linear", {}),
        ("granite", "all-linear", {}),
        ("qwen3-moe", ["q_proj", "k_proj", "v_proj", "o_proj"], {}),
        ("qwen3.5", "all-linear", {}),
        ("qwen3-next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"], {}),  # interleaved
        ("deepseek-v2-lite", [*LATENT, "q_proj"], {"mla_prefill": "expanded"}),
        ("deepseek-v3", [*LATENT, "q_a_proj", "q_b_proj", *SHARED], {"mla_prefill": "absorbed"}),
    ],
)
def test_families_agree_with_peft(variant, modules, settings, tmp_path):
    base = write_checkpoint(tmp_path / "base", **VARIANTS[variant])
    two = [write_adapter(base, tmp_path / f"a{n}", n, target_modules=modules) for n in (0, 1)]
    model = load(base, adapters=two, **settings).model
    expected = peft_logits(base, two[1], TOKENS)
    assert (logits_of(model, TOKENS) - expected).abs().max() > 0.001
    assert_close(logits_of(model, TOKENS, ENDS, 1), expected, atol=1e-4, rtol=0)
    if settings.get("mla_prefill") != "expanded":  # which depends on the chunks
        assert_batch_changes_nothing(model, [1, NO_ADAPTER, 0])


ENDS_TOO = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}
SAVED = {"modules_to_save": ["embed_tokens", "lm_head", "model.norm", "input_layernorm"]}


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied and saved embeddings
@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("llama-biases", {"exclude_modules": ["k_proj", "model.layers.1.mlp.up_proj"]}),
        ("llama-biases", {"exclude_modules": r".*\.mlp\..*"}),
        ("llama-biases", ENDS_TOO),
        ("llama-biases", SAVED),
        ("llama-tied", ENDS_TOO),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}),
        ("llama-tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", ENDS_TOO),  # which scales its embeddings, and caps its logits
        ("gemma3", {"modules_to_save": ["lm_head", "post_feedforward_layernorm"]}),
    ],
)
def test_pefts_other_settings_agree_with_it(variant, config, tmp_path):
    base = write_checkpoint(tmp_path / "base", **VARIANTS[variant])
    folders = [write_adapter(base, tmp_path / f"a{n}", n, **config) for n in (0, 1)]
    folders.insert(1, write_adapter(base, tmp_path / "plain"))
    model, expected = load(base, adapters=folders).model, peft_logits(base, folders[2], TOKENS)
    assert (logits_of(model, TOKENS) - expected).abs().max() > 0.001
    assert_close(logits_of(model, TOKENS, ENDS, 2), expected, atol=1e-4, rtol=0)
    assert torch.equal(logits_of(model, TOKENS), logits_of(load(base).model, TOKENS))
    assert_batch_changes_nothing(model, adapters := [2, NO_ADAPTER, 0, 1, 2])
    features = features_of(model, TOKENS[: len(adapters)])
    alone = [model.logits(row[None], [n]) for row, n in zip(features, adapters, strict=True)]
    assert torch.equal(model.logits(features, adapters), torch.cat(alone))


@pytest.mark.parametrize("kernels", sorted({*draftmesh_kernels.available()} - {"reference"}))
def test_a_mixed_batch_changes_no_bit_and_the_base_stays_as_it_was(target, three, kernels):
    plain, loaded = (load(target, kernels, "bfloat16", adapters=each) for each in ([], three))
    assert loaded.fingerprint == plain.fingerprint
    assert torch.equal(logits_of(loaded.model, TOKENS, ENDS), logits_of(plain.model, TOKENS))
    assert_batch_changes_nothing(loaded.model, [2, NO_ADAPTER, 0, 1, 0])


@pytest.mark.parametrize("kind", ["int8", "int4", "gguf", "awq", "fp8 cache"])
def test_an_adapter_has_its_effect_over_any_format(target, copy, kind, tmp_path):
    """The base's rounding moves the logits too, but far less than this strong adapter does."""
    folder, base, settings = write_adapter(target, tmp_path / "a", spread=0.25), copy, {}
    if kind == "gguf":
        base = write_gguf(target, tmp_path / "m.gguf", "Q8_0")
    elif kind == "awq":
        store_quantized(copy, "awq")
    else:
        settings = {"cache_dtype": "fp8"} if kind == "fp8 cache" else {"quantization": kind}
    model, expected = (
        load(base, adapters=[folder], **settings).model,
        peft_logits(target, folder, TOKENS),
    )
    plain = logits_of(model, TOKENS)
    rounding = distance(plain, logits_of(load(target).model, TOKENS))
    error = distance(logits_of(model, TOKENS, ENDS, 0), expected)
    assert error < 2 * rounding and error < distance(plain, expected) / 2
    assert_batch_changes_nothing(model, [NO_ADAPTER, 0])


def test_a_fingerprint_tells_every_change_of_an_adapter(target, three, adapter):
    def fingerprint(**settings):
        return load(target, adapters=[adapter], **settings).adapters[adapter.name]

    seen = [fingerprint()]
    assert seen == [load(target, adapters=three[:1]).adapters[adapter.name]]  # another folder
    seen.append(fingerprint(quantization="int8"))
    seen += load(target, adapters=three).adapters.values()  # where it is padded
    edit_json(adapter / "adapter_config.json", lora_alpha=7)
    seen.append(fingerprint())
    edit_adapter(adapter, lambda tensors: tensors[f"{QUERY}.lora_B.weight"][-1, -1].add_(0.01))
    seen.append(fingerprint())
    assert len(set(seen)) == len(seen)


def refused(target, adapters, cause):
    with pytest.raises(DraftmeshError, match=cause) as caught:
        load(target, adapters=adapters)
    assert "; " in str(caught.value), "no remedy"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save has lm_head, which matches none"),
        ({"exclude_modules": ["up_proj"]}, r"exclude_modules has model\.layers\.0\.mlp\.up_proj"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"future_config": {"on": True}}, "sets future_config"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"target_modules": ["q_proj", "qproj"]}, "qproj, which matches none"),
        ({"target_modules": "q_proj"}, "q_proj, which matches none"),
        ({"target_modules": ["q_proj"]}, r"lacks model\.layers\.0\.mlp\.down_proj"),
        ({"target_modules": "("}, "no regex"),
        ({"target_modules": 3}, "a list or a regex"),
        ({"rank_pattern": {"w1": 4}}, "rank_pattern has w1, which matches none"),
        ({"alpha_pattern": {"w1": 4}}, "alpha_pattern has w1, which matches none"),
        ({"alpha_pattern": ["q_proj"]}, "must be an object"),
        ({"lora_alpha": "16"}, "no fitting number"),
        ({"lora_alpha": float("nan")}, "no fitting number"),
        ({"r": 8}, r"as \[4, 104\].*need \[8, 104\]"),
    ],
)
def test_a_config_that_cannot_be_applied_is_refused(target, adapter, changes, cause):
    edit_json(adapter / "adapter_config.json", **changes)
    refused(target, [adapter], cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{QUERY}.lora_B.weight", None, "lora_B.weight is missing"),
        (f"{QUERY}.lora_B.weight", torch.ones(32, 4), "its own base model"),
        (f"{QUERY}.lora_B.weight", torch.full((64, 4), torch.nan), "NaN"),
        (f"{QUERY}.lora_B.weight", torch.ones(64, 4, dtype=torch.int8), "floats"),
        (f"{QUERY}.base_layer.bias", torch.ones(64), "not a linear layer's A or B"),
        (f"{QUERY.replace('.0.', '.2.')}.lora_A.weight", torch.ones(4, 64), "matches no proj"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(4, 64), "lacks lm_head"),
        ("base_model.model.lm_head.weight", torch.ones(322, 64), "if it adds tokens, merge"),
        ("base_model.model.model.norm.weight", torch.full((64,), torch.inf), "NaN or infinite"),
        (f"{QUERY}.weight", torch.ones(64, 64), "replaces model.layers.0.self_attn.q_proj"),
    ],
)
def test_weights_that_cannot_be_applied_are_refused(target, adapter, name, tensor, cause):
    edit_adapter(
        adapter, lambda its: its.pop(name) if tensor is None else its.update({name: tensor})
    )
    refused(target, [adapter], cause)


def test_what_is_no_adapter_is_refused(target, adapter):
    weights = adapter / "adapter_model.safetensors"
    refused(target, [adapter, adapter], "twice")
    refused(target, [target], "has no adapter_config.json")
    refused(target, [weights], "is a file")
    refused(target, [adapter / "absent"], "no folder")
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(target, [adapter], "damaged")
    weights.unlink()
    refused(target, [adapter], "has no adapter_model.safetensors")
