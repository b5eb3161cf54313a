"""GGUF files of generated checkpoints, laid out as llama.cpp's converter lays them out."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from draftmesh.model.weights.gguf_blocks import BLOCKS
from draftmesh_kernels import Quantized

ARCHITECTURES = {
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
}
# The writer's method for each key of config.json.
SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "sliding_window": "sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "v_head_dim": "value_length_mla",
    "qk_rope_head_dim": "rope_dimension_count",
}
# Where each type's float16 scales and offsets lie in a block.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82)}
_HALVES |= {"Q3_K": (108,), "Q6_K": (208,), "MXFP4": (), "NVFP4": (), "IQ1_M": ()}
_HALVES |= {"TQ1_0": (52,), "TQ2_0": (64,)}


def random_blocks(kind, outputs, inputs, seed=0):
    """Bytes with every code and factor, since the package cannot round to most types."""
    rng, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    data = rng.integers(0, 256, (outputs, inputs // block, size), np.uint8)
    for at in _HALVES.get(kind, (0,)):
        data[..., at : at + 2] = rng.normal(0, 1e-3, (*data.shape[:2], 1)).astype("f2").view("u1")
    if kind == "MXFP4":
        data[..., 0] = rng.integers(115, 125, data.shape[:2])
    if kind == "NVFP4":
        data[..., :4] = rng.choice([*range(40), 127], data[..., :4].shape)
    if kind == "IQ1_M":  # its scale's exponent lies in the top nibbles of its last words
        data[..., -1] = data[..., -1] & 0x8F | 0x10
    return data.reshape(outputs, -1)


def random_weight(kind, outputs, inputs):
    """The weight as we hold it, and its values as the package gives them."""
    data, (layout, split) = random_blocks(kind, outputs, inputs), BLOCKS[kind]
    blocks = torch.from_numpy(data).view(outputs, -1, gguf.GGML_QUANT_SIZES[Type[kind]][1])
    tensors = {name: tensor.flatten(1) for name, tensor in split(blocks).items()}
    return Quantized(layout, inputs, tensors), torch.from_numpy(gguf.dequantize(data, Type[kind]))


def write_gguf(folder, path, kind="F32", tensors_a_part=0, edit=lambda writer: None):
    """`kind` is the matrices' type, or a function from a tensor's name to it. Returns the path."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_part)
    tensors = load_file(folder / "model.safetensors")
    _add_settings(writer, config, sum("enorm" in name for name in tensors))
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(
        {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}[architecture], 8
    )
    mtp_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 8)
    suffixes = (".weight", ".bias")
    for name, tensor in _converted(tensors, config, architecture):
        if not name.startswith("blk."):
            name = names.get_name(name, suffixes) or mtp_names.get_name(name, suffixes)
        its = kind(name) if callable(kind) else kind
        if tensor.dim() == 1 or "gate_inp" in name or name.endswith(".bias"):
            its = "F32"
        elif tensor.shape[-1] % gguf.GGML_QUANT_SIZES[Type[its]][0]:
            its = "F16"
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), Type[its]), raw_dtype=Type[its])
    return written(writer, edit)


def write_gguf_dspark(folder, path, kind="F32", edit=lambda writer: None):
    """Of a folder that `support.dflash` wrote. The gguf package lacks these names."""
    config = json.loads((folder / "config.json").read_text())
    own, writer = config["dflash_config"], gguf.GGUFWriter(path, "dflash")
    _add_settings(writer, config | {"rope_parameters": config}, 0)
    writer.add_uint32("dflash.block_size", config["block_size"])
    writer.add_array("dflash.target_layers", [layer + 1 for layer in own["target_layer_ids"]])
    writer.add_mask_token_id(own["mask_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 8)
    outer = {"fc": "fc", "hidden_norm": "enc.output_norm", "lm_head": "output"}
    outer |= {f"markov_head.markov_w{n}": f"markov_w{n}" for n in (1, 2)}
    outer["confidence_head.proj"] = "conf_proj"
    for name, tensor in load_file(folder / "model.safetensors").items():
        stem = name.removesuffix(".weight")
        its = Type[kind if tensor.dim() == 2 and tensor.shape[1] % 32 == 0 else "F32"]
        name = f"{outer.get(stem) or names.get_name(f'model.{stem}')}.weight"
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), its), raw_dtype=its)
    return written(writer, edit)


def written(writer, edit=lambda writer: None):
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def _add_settings(writer, config, mtp_layers):
    for key, method in SETTINGS.items():
        if config.get(key) is not None:
            getattr(writer, f"add_{method}")(config[key])
    if mtp_layers:
        writer.add_nextn_predict_layers(mtp_layers)
        writer.add_block_count(config["num_hidden_layers"] + mtp_layers)
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if config["model_type"] in ("gemma3_text", "gemma4_text", "olmo3"):
        writer.add_sliding_window_pattern(["sliding" in kind for kind in config["layer_types"]])
    if config["model_type"] == "gemma4_text":
        _add_gemma4_sizes(writer, config)
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "kv_lora_rank" in config:
        writer.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    if config["model_type"] == "glm4_moe":
        writer.add_rope_dimension_count(config["head_dim"] // 2)


def _add_gemma4_sizes(writer, config):
    count = config["num_hidden_layers"]
    layers = [config | config["per_layer_config"].get(str(n), {}) for n in range(count)]
    wide = [n >= count - config["num_kv_shared_layers"] for n in range(count)]
    writer.add_key_length(size := layers[-1]["head_dim"])
    writer.add_key_length_swa(config["head_dim"])
    writer.add_head_count_kv([layer["num_key_value_heads"] for layer in layers])
    writer.add_feed_forward_length([config["intermediate_size"] << each for each in wide])
    writer.add_tensor("rope_freqs.weight", np.float32([1] * (size // 8) + [1e30] * (size // 8 * 3)))


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [1 if t not in added else 3 if added[t]["special"] else 4 for t in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_chat_template(config["chat_template"])


def _converted(tensors, config, architecture):
    experts = defaultdict(dict)
    for name, tensor in tensors.items():
        tensor = tensor.float()
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts[expert[1] + expert[3]][int(expert[2])] = tensor
        elif name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                stacked = f"mlp.experts.{part}_proj"
                yield name.replace("block_sparse_moe.input_linear", stacked), half
        elif architecture == "gpt-oss" and (stack := re.search(r"(gate_up|down)_proj", name)):
            parts, kind = stack[1].split("_"), "bias" if name.endswith("bias") else "weight"
            for first, part in enumerate(parts):
                own = tensor[..., first :: len(parts)]
                yield (
                    f"{name[: stack.start()]}{part}_proj.{kind}",
                    own if kind == "bias" else own.mT,
                )
        elif scale := re.fullmatch(r"model.layers.(\d+).router.(per_expert_)?scale", name):
            yield f"blk.{scale[1]}.ffn_{'down_exps' if scale[2] else 'gate_inp'}.scale", tensor
        elif name.endswith(("_proj", "layer_scalar", "sinks")):
            yield f"{name}.weight", tensor
        elif "kv_b_proj" in name:
            by_head = tensor.view(config["num_attention_heads"], -1, tensor.shape[1])
            yield name.replace("kv_b", "k_b"), by_head[:, : config["qk_nope_head_dim"]].mT
            yield name.replace("kv_b", "v_b"), by_head[:, config["qk_nope_head_dim"] :]
        elif re.search("[qk]_proj", name) and re.match("llama|granite|smollm3", architecture):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            halves = tensor.view(heads, 2, -1, *tensor.shape[1:])
            yield name, halves.transpose(1, 2).reshape(tensor.shape)
        else:
            plus_one = architecture == "gemma3" and "norm" in name
            yield name.replace("correction_bias", "correction.bias"), tensor + plus_one
    for name, each in experts.items():
        yield name, torch.stack([each[number] for number in sorted(each)])
