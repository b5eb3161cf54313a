"""Files laid out as Ollama's converter wrote its published models."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from gateway.chat_formats.gemma4 import GEMMA4
from gateway.chat_formats.harmony import HARMONY
from gateway.request.format_choice import choose_format
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.families import GPT_OSS, QWEN3_5, VARIANTS
from support.gguf_files import add_tokenizer, write_gguf, written
from support.hybrids import write_hybrid
from support.models import head_logits, load, logits_of

TOKENS = torch.randint(VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Looks", "parameters": CITY}}
]
CALL = {"id": "a", "type": "function", "function": {"name": "sky", "arguments": {"city": "Oslo"}}}
CALLED = [
    *CHAT,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "grey"},
]


def rewrite(writer, keys=(), tensors=(), dropped=()):
    """Renames by regexes, adds an encoder, and leaves out the chat template."""

    def renamed(entries, rules):
        for pattern, new in dict(rules).items():
            entries = {re.sub(pattern, new, name): each for name, each in entries.items()}
        return entries

    writer.kv_data[0], writer.tensors[0] = (
        renamed(writer.kv_data[0], keys),
        renamed(writer.tensors[0], tensors),
    )
    for key in ("tokenizer.chat_template", *dropped):
        del writer.kv_data[0][key]
    for name in ("v.blk.0.attn_q.weight", "mm.input_projection.weight"):
        writer.add_tensor(name, np.ones((4, 4), "f4"))


def as_sentencepiece(writer, padding=()):
    tokens = ["<pad>", "<bos>", "<eos>", "▁", "a", "▁a", *(f"<{n}>" for n in range(VOCAB_SIZE - 6))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens, *padding])
    writer.add_token_types([3] * 3 + [1] * (VOCAB_SIZE - 3) + [4] * len(padding))
    writer.add_token_scores([0.0] * (VOCAB_SIZE + len(padding)))
    writer.add_token_merges(["▁ a"])
    writer.add_array("tokenizer.ggml.eos_token_ids", [2, 9])


def assert_same_model(file, folder):
    assert_close(*(logits_of(load(m).model, TOKENS) for m in (file, folder)), atol=1e-4, rtol=0)


def template_of(file):
    return load_templates(Checkpoint(str(file)).files, {"bos_token": "<bos>"}, None)[0]


@pytest.mark.parametrize("stretched", [False, True], ids=["1b", "4b"])
def test_gemma_3(stretched, tmp_path):
    scaled = {"rope_type": "linear", "factor": 8.0} if stretched else {"rope_type": "default"}
    ropes = {
        "full_attention": scaled | {"rope_theta": 3e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    }
    settings = VARIANTS["gemma3"] | {"query_pre_attn_scalar": 24, "rope_parameters": ropes}
    length = 131072 if stretched else 32768
    folder = write_checkpoint(tmp_path / "model", **settings, max_position_embeddings=length)

    def edit(writer):
        rewrite(
            writer,
            {"freq_base": "global.freq_base"},
            (),
            ["gemma3.attention.layer_norm_rms_epsilon"],
        )
        writer.add_float32("gemma3.rope.local.freq_base", 500)
        writer.add_uint32("gemma3.mm.tokens_per_image", 256)
        as_sentencepiece(writer, ["<image_soft_token>"])

    file = write_gguf(folder, tmp_path / "sha256-0123", edit=edit)
    assert_same_model(file, folder)
    vocabulary = Vocabulary(Checkpoint(str(file)))
    assert vocabulary.tokenizer.encode("a a").tokens == ["<bos>", "a", "▁a"]
    assert vocabulary.tokenizer.get_vocab_size() == VOCAB_SIZE and vocabulary.end_tokens == {2, 9}
    assert template_of(file).render(CHAT, {}) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    )


def test_gemma_4(tmp_path):
    def edit(writer):
        rewrite(writer, (), {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
        writer.add_tensor("a.blk.0.ln1.weight", np.ones(4, "f4"))
        as_sentencepiece(writer)

    folder = write_checkpoint(tmp_path / "model", **VARIANTS["gemma4"])
    file = write_gguf(folder, tmp_path / "sha256-0123", edit=edit)
    assert_same_model(file, folder)
    assert Vocabulary(Checkpoint(str(file))).tokenizer.encode("a a").tokens == ["<bos>", "a", "▁a"]
    template = template_of(file)
    assert choose_format(template) is GEMMA4
    assert template.render(CALLED, {"tools": TOOLS}).replace('<|"|>', "'") == (
        "<bos><|turn>system\nBe brief.<|tool>declaration:sky{description:'Looks',parameters:"
        "{properties:{city:{type:'STRING'}},required:['city'],type:'OBJECT'}}<tool|><turn|>\n"
        "<|turn>user\nHi<turn|>\n<|turn>model\n<|tool_call>call:sky{city:'Oslo'}<tool_call|>"
        "<|tool_response>response:sky{value:'grey'}<tool_response|>"
    )


def test_gpt_oss(tmp_path):
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}

    def edit(writer):
        rewrite(writer, {"^gpt-oss": "gptoss"}, names, ["gptoss.rope.scaling.type"])
        writer.add_string("general.architecture", "gptoss")
        writer.add_tokenizer_pre("default")

    folder = write_checkpoint(tmp_path / "model", **GPT_OSS)
    file = write_gguf(folder, tmp_path / "sha256-0123", edit=edit)
    assert_same_model(file, folder)
    pieces = Vocabulary(Checkpoint(str(file))).tokenizer.pre_tokenizer.pre_tokenize_str("aB1234")
    assert [piece for piece, _ in pieces] == ["a", "B", "123", "4"]
    template = template_of(file)
    assert choose_format(template) is HARMONY
    text = template.render(CALLED, {"tools": TOOLS, "reasoning_effort": "low"})
    assert "\n\nReasoning: low\n\n" in text
    assert text.partition("<|end|>")[2] == (
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\n// Looks\ntype sky = (_: {\ncity: string,\n}) => any;\n\n"
        "} // namespace functions<|end|><|start|>user<|message|>Hi<|end|><|start|>assistant "
        'to=functions.sky<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|><|start|>'
        'functions.sky to=assistant<|channel|>commentary<|message|>"grey"<|end|><|start|>assistant'
    )


def write_qwen(folder, path):
    """Each key head has one value head, so none is reordered. The MTP layer is only renamed."""
    config = json.loads((folder / "config.json").read_text())
    count, moe = config["num_hidden_layers"], "num_experts" in config
    writer = gguf.GGUFWriter(path, architecture := "qwen35moe" if moe else "qwen35")
    full = [kind == "full_attention" for kind in config["layer_types"]]
    rope = config["rope_parameters"]
    settings = {
        "block_count": count,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size", 0),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": [config["num_key_value_heads"] * each for each in full],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        **dict.fromkeys(["mrope_sections", "rope.mrope_section"], [2, 1, 1]),  # noqa: RUF024
        **dict.fromkeys(["rope.mrope_interleaved", "ssm.v_head_reordered"], True),
        **dict.fromkeys(["image_token_id", "vision_start_token_id", "vision.block_count"], 7),
        "ssm.inner_size": config["linear_value_head_dim"] * config["linear_num_value_heads"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
    }
    if moe:
        settings |= {
            "expert_count": config["num_experts"],
            "expert_used_count": config["num_experts_per_tok"],
            "expert_feed_forward_length": config["moe_intermediate_size"],
            "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
            "norm_top_k_prob": True,
        }
    for key, value in settings.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], count)
    tensors = {name: t.float() for name, t in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        layer = re.sub(r"^mtp\.layers", "model.layers", name)
        ours = names.get_name(layer.replace("dt_bias", "dt_proj"), (".weight",)) or name
        if name.startswith("mtp."):
            ours = ours.replace("blk.", "mtp.layers.") if layer != name else name
        elif expert := re.fullmatch(
            r"model.layers.(\d+).mlp.experts.(\d+).(\w+)_proj.weight", name
        ):
            if expert[2] != "0":
                continue
            each = (name.replace("experts.0", f"experts.{n}") for n in range(config["num_experts"]))
            ours = f"blk.{expert[1]}.ffn_{expert[3]}_exps.weight"
            tensor = torch.stack([tensors[n] for n in each])
        elif ours.endswith("ssm_a"):
            tensor = -tensor.exp()
        elif ours.endswith("_norm.weight") and "ssm_norm" not in ours:
            tensor = tensor + 1
        writer.add_tensor(ours, (tensor[:, 0] if "conv1d" in ours else tensor).numpy())
    writer.add_tensor("v.patch_embed.weight", np.ones((4, 4), "f4"))
    return written(writer)


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe"])
def test_qwen_3_5_and_its_mtp_layer(variant, tmp_path):
    heads = {"linear_num_value_heads": QWEN3_5["linear_num_key_heads"]}
    settings = {key: value for key, value in VARIANTS[variant].items() if key != "wrapper"}
    folder = write_hybrid(tmp_path / "model", **settings | heads)
    file = write_qwen(folder, tmp_path / "sha256-0123")
    assert_same_model(file, folder)
    both = (head_logits(load(each, drafter="mtp"), TOKENS) for each in (file, folder))
    assert_close(*both, atol=1e-4, rtol=0)


def test_a_model_is_found_by_its_name_in_ollama(target, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    file = write_gguf(target, tmp_path / "blobs" / "sha256-0123")
    kinds = {"template": "sha256:4567", "model": "sha256:0123"}
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{k}", "digest": d} for k, d in kinds.items()
    ]
    for name, path in {"tiny3.5:1b": "library/tiny3.5/1b", "acme/tiny:q4": "acme/tiny/q4"}.items():
        manifest = tmp_path / "manifests/registry.ollama.ai" / path
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        assert Checkpoint(name).location == file
