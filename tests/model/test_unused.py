"""What a checkpoint holds is used, known to be harmless, or refused by name."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import parse_head
from draftmesh.model.families import FAMILIES, parse_config
from draftmesh.model.weights.loader import Loader
from support import dflash
from support.checkpoints import LATENT, SIZES, V2, edit_json, edit_weights, write_checkpoint
from support.families import YARN
from support.gguf_files import write_gguf
from support.models import load, logits_of
from support.quantized import store_quantized

TOKENS = list(range(3, 30))
LAYER = "model.layers.1"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EAGLE = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 320}


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


@pytest.fixture
def before_loading(monkeypatch):
    monkeypatch.setattr(Loader, "projection", lambda *_: pytest.fail("the load has begun"))


def add(folder, name, tensor):
    edit_weights(folder, lambda tensors: tensors.update({name: tensor}))


def gguf_with(folder, path, **keys):
    def edit(writer):
        for key, value in keys.items():
            kind = {bool: "bool", int: "uint32", float: "float32", str: "string"}[type(value)]
            getattr(writer, f"add_{kind}")(writer.arch * key.startswith(".") + key, value)

    return write_gguf(folder, path / "model.gguf", edit=edit)


def test_a_config_with_too_few_layers(folder, tmp_path, before_loading):
    edit_json(folder / "config.json", num_hidden_layers=1)
    for model in (folder, write_gguf(folder, tmp_path / "cut.gguf")):
        with pytest.raises(DraftmeshError, match=f"has the tensor {LAYER}"):
            load(model)


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.q_proj.bias",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.mlp.up_proj.weight_scale",
        f"{LAYER}.mlp.experts.gate_up_proj",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_an_unread_tensor(folder, name, before_loading):
    add(folder, name, torch.ones(64))
    with pytest.raises(DraftmeshError, match=f"has the tensor {name}, which"):
        load(folder)


def test_a_tensor_of_another_quantised_format(folder, before_loading):
    store_quantized(folder, "awq")
    add(folder, f"{LAYER}.mlp.up_proj.g_idx", torch.ones(64))
    with pytest.raises(DraftmeshError, match=r"up_proj\.g_idx"):
        load(folder)


def test_harmless_tensors_change_nothing(folder, target):
    names = [
        f"{LAYER}.self_attn.rotary_emb.inv_freq",
        f"{LAYER}.self_attn.k_scale",
        f"{LAYER}.mlp.up_proj.input_scale",
        "model.layers.2.enorm.weight",
        "model.layers.2.mlp.up_proj.weight",
        "mtp.fc.weight",
        "model.vision_embedder.pos_embedding",
        "v_head.summary.weight",
    ]
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(4) for name in names}))
    add(folder, f"{LAYER}.mlp.up_proj.bias", torch.zeros(104))
    assert load(folder).fingerprint == load(target).fingerprint


def test_a_tied_output_layer_must_be_a_copy(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(DraftmeshError, match=r"lm_head\.weight that differs"):
        load(folder)
    edit_weights(folder, lambda ts: ts["lm_head.weight"].copy_(ts["model.embed_tokens.weight"]))
    model = load(folder).model
    assert model.output is model.embeddings


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("llama", {"sliding_window": 16}, None),
        ("llama", {"is_causal": False}, None),
        ("llama", {"clip_qkv": 8.0}, None),
        ("llama", {"embedding_multiplier": 12}, None),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, None),
        ("olmo3", {"layer_types": ["full_attention", "chunked_attention"]}, None),
        ("olmo3", {"rope_parameters": YARN}, "rope_type"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, None),
        ("granite", {"position_embedding_type": "nope"}, None),
        ("mixtral", {"norm_topk_prob": False} | EXPERTS, None),
        ("mixtral", {"routed_scaling_factor": 2.5} | EXPERTS, None),
        ("deepseek_v2", {"scoring_func": "sigmoid"} | LATENT, None),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4"),
    ],
)
def test_a_setting_that_would_change_the_computation(family, settings, key):
    with pytest.raises(DraftmeshError, match=f"sets {key or next(iter(settings))}"):
        parse_config(SIZES | {"model_type": family} | settings, "model")


def test_settings_that_change_nothing():
    plain = SIZES | {"model_type": "llama"}
    others = {
        "unsloth_version": "2025.1",
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
        "_attn_implementation_autoset": True,
        "use_flash_attention": True,
        "attention_dropout": 0.1,
        "temperature": 0.7,
        "rope_interleaved": False,
        "attn_logit_softcapping": None,
        "residual_multiplier": 1.0,
        "layer_types": ["full_attention"] * 2,
        "sliding_window": 256,
        "norm_topk_prob": True,
    }
    assert parse_config(plain | others, "model") == parse_config(plain, "model")
    window = {"sliding_window": 16, "use_sliding_window": False}
    assert parse_config(plain | window, "model") == parse_config(plain, "model")


def test_dual_chunk_attention_ends_the_context_where_it_would_begin():
    plain = SIZES | {"model_type": "qwen2", "max_position_embeddings": 262144}
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    config = parse_config(
        plain | {"max_position_embeddings": 1010000, "dual_chunk_attention_config": chunks}, "model"
    )
    assert config.max_length == 262144


@pytest.mark.parametrize("family", FAMILIES)
def test_all_that_transformers_writes_by_default_is_accepted(family):
    raw = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    raw |= {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}.get(
        family, {}
    )
    if family == "granitemoehybrid":  # by default no layer has attention
        raw["layer_types"][0] = "full_attention"
    layers = raw.get("num_hidden_layers") or len(raw["layers_block_type"])
    assert len(parse_config(raw, family).layers) == layers


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        (".attention.temperature_scale", 0.1),
        (".attention.causal", False),
        (".attention.clamp_kqv", 8.0),
        (".attention.scale", 0.5),
        (".final_logit_softcapping", 30.0),
        (".rope.dimension_count", 8),
        (".rope.scaling.attn_factor", 0.5),
        (".of_a_later_release", 3),
    ],
)
def test_unread_gguf_metadata(target, tmp_path, key, value):
    with pytest.raises(DraftmeshError, match=f"sets (llama)?{key}"):
        Checkpoint(str(gguf_with(target, tmp_path, **{key: value})))


def test_harmless_gguf_metadata(target, tmp_path):
    expected = Checkpoint(str(gguf_with(target, tmp_path))).config
    keys = {
        "general.quantized_by": "someone",
        "quantize.imatrix.entries_count": 3,
        "mradermacher.convert_type": "hf",
        "someone.converted_at": "noon",
        ".vocab_size": 320,
        ".rope.dimension_count": 16,
        ".rope.scaling.finetuned": False,
        ".attention.causal": True,
        ".attention.max_alibi_bias": 0.0,
    }
    assert Checkpoint(str(gguf_with(target, tmp_path, **keys))).config == expected


def test_a_gguf_tensor_that_would_hide_another(target, tmp_path):
    def edit(writer):
        writer.add_tensor("blk.0.post_attention_norm.weight", np.ones(64, "f4"))

    with pytest.raises(DraftmeshError, match=r"blk\.0\.post_attention_norm"):
        load(write_gguf(target, tmp_path / "model.gguf", edit=edit))


def test_deepseek2_with_softmax_normalises_its_experts_weights_if_it_says_so(tmp_path):
    """transformers has no such router, so its own is wrapped."""
    folder = write_checkpoint(tmp_path / "model", **V2, norm_topk_prob=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, given: (*given[:2], given[2] / given[2].sum(-1, keepdim=True))
    )
    expected = theirs(torch.tensor([TOKENS])).logits[0]
    for model in (folder, gguf_with(folder, tmp_path, **{".expert_gating_func": 1})):
        actual = logits_of(load(model).model, TOKENS)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for key, value in ((".attention.temperature_scale", 0.1), (".expert_gating_func", 4)):
        with pytest.raises(DraftmeshError, match=key[1:]):
            Checkpoint(str(gguf_with(folder, tmp_path, **{key: value})))


MAGNITUDE = 1 + 0.1 * math.log(YARN["factor"])


# DeepSeek-R1-0528-Qwen3-8B cancels the magnitude, and OLMo 3 repeats it.
@pytest.mark.parametrize(
    ("factor", "magnitude"),
    [(1 / MAGNITUDE, 1), (0.5, MAGNITUDE / 2), (1.0, MAGNITUDE), (MAGNITUDE, MAGNITUDE)],
)
def test_attn_factor_multiplies_yarns_magnitude(folder, tmp_path, factor, magnitude):
    edit_json(folder / "config.json", rope_parameters=YARN | {"attention_factor": magnitude})
    expected = logits_of(load(folder).model, TOKENS)
    edit_json(folder / "config.json", rope_parameters=YARN | {"attn_factor": factor})
    file = gguf_with(folder, tmp_path, **{".rope.scaling.yarn_attn_factor": factor})
    for model in (folder, file):
        actual = logits_of(load(model).model, TOKENS)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_a_heads_switches_may_be_under_eagle_config(target):
    config = Checkpoint(str(target)).config
    switches = {"norm_before_fc": True, "norm_before_residual": True, "norm_output": True}
    nested = parse_head(EAGLE | {"eagle_config": switches}, "head", config)
    assert nested == parse_head(EAGLE | switches, "head", config)
    assert nested.tap_norms == ["input_norm"]


@pytest.mark.parametrize(
    "setting", [{"use_aux_hidden_state": False}, {"eh_proj_before_attn": True}, {"logit_scale": 2}]
)
def test_a_heads_unread_setting(target, setting):
    for raw in (EAGLE | setting, EAGLE | {"eagle_config": setting}):
        with pytest.raises(DraftmeshError, match=f"sets {next(iter(setting))}"):
            parse_head(raw, "head", Checkpoint(str(target)).config)


def test_a_heads_unread_tensor(target, tmp_path, before_loading):
    head = dflash.write_head(tmp_path / "dflash")
    edit_json(head / "config.json", num_hidden_layers=1)
    with pytest.raises(DraftmeshError, match=r"has the tensor layers\.1\."):
        load(target, drafter=f"dflash:{head}")
    (tmp_path / "config.json").write_text(json.dumps(EAGLE))
    save_file({"input_norm.weight": torch.ones(192)}, tmp_path / "model.safetensors")
    with pytest.raises(DraftmeshError, match=r"has the tensor input_norm\.weight"):
        load(target, drafter=f"eagle3:{tmp_path}")


def test_an_adapters_unread_setting(target, tmp_path):
    config = {"peft_type": "LORA", "lora_dropout": 0.1, "output_multiplier": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(DraftmeshError, match="sets output_multiplier"):
        load(target, adapters=[tmp_path])
