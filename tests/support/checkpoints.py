"""Small checkpoints with random weights, written by transformers."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 320
END = 2
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
AGENT_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{ eos_token }}{% endfor %}{{ bos_token }}assistant:
{% if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}
"""
CORPUS = (
    "the drafter guesses the next tokens and the verifier checks them in one pass, "
    "so that speculation changes how fast tokens come and never which tokens come"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": END,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 8,
    "moe_intermediate_size": 24,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
}
V2 = {"family": "DeepseekV2", **LATENT}
V3 = {"family": "DeepseekV3", **LATENT, "n_group": 4, "topk_group": 2}

transformers.logging.disable_progress_bar()


def write_tokenizer(folder, corpus=CORPUS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 2,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": CHAT_TEMPLATE, "bos_token": "<|start|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_checkpoint(
    folder, family="Llama", dtype=torch.bfloat16, shard_size="1GB", wrapper=None, **settings
):
    """`wrapper` has the family and the other settings of a multimodal model around this one."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    auto = transformers.AutoModelForCausalLM
    if wrapper:
        outer = dict(wrapper, text_config=config)
        config = getattr(transformers, f"{outer.pop('family')}Config")(**outer)
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config)
    with torch.no_grad():
        for name, parameter in model.state_dict(keep_vars=True).items():
            if name.endswith("A_log"):  # or a recurrent state would forget within a token or two
                parameter.uniform_(-5, -1)
            if parameter.dim() == 2 and not parameter.any():  # a router
                parameter.normal_(std=0.15)
            if parameter.dim() == 1:  # norms start as ones and biases as zeros, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def read_oracle(folder):
    """transformers' model, in float32. Some wrappers have no class for their text model alone."""
    causal = type(transformers.AutoConfig.from_pretrained(folder)) in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def write_draft(target, folder, padding=0, noise=0.012):
    """The target with its weights disturbed, so that it guesses right about half the time."""
    shutil.copytree(target, folder)
    torch.manual_seed(1)

    def disturb(tensors):
        for name, tensor in tensors.items():
            tensor += noise * torch.randn_like(tensor)
            if len(tensor) == VOCAB_SIZE:
                tensors[name] = torch.cat([tensor, 9 * tensor[:padding]])

    edit_weights(folder, disturb)
    edit_json(folder / "config.json", vocab_size=VOCAB_SIZE + padding)
    return folder


def store_as_fp8(folder, block=(16, 24)):
    """As DeepSeek-V3 is published. Returns the tensors that this stands for."""
    widened = {}

    def quantize(tensors):
        for name, weight in list(tensors.items()):
            widened[name] = weight
            if "_proj" in name and weight.dim() == 2:
                counts = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
                scales = tensors[f"{name}_scale_inv"] = 0.002 + 0.01 * torch.rand(counts)
                each = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
                tensors[name] = (weight / each).to(torch.float8_e4m3fn)
                widened[name] = tensors[name].float() * each

    edit_weights(folder, quantize)
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=method)
    return widened


def store_as_mxfp4(folder):
    """Gives gpt-oss random experts, as they are published. Returns them as transformers would."""
    widened = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = (count, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
            widened[name] = convert_moe_packed_tensors(blocks, scales)

    edit_weights(folder, quantize)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return widened


def soften_attention(folder):
    """Gemma 4 does not scale its scores, so with random norms any rounding changes their winner."""

    def shrink(tensors):
        for name in [name for name in tensors if "k_norm" in name]:
            tensors[name] /= 16

    edit_weights(folder, shrink)
    return folder
