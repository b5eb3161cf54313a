"""EAGLE-3 heads with random weights, in their authors' format."""

import json

import torch
from safetensors.torch import save_file

from support.checkpoints import SIZES, VOCAB_SIZE


def write_eagle3(folder, tokens=100, **settings):
    """Its output layer has that many tokens. With none it has no such layer, as NVIDIA's."""
    config = SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    config |= {"num_hidden_layers": 1, "draft_vocab_size": tokens or VOCAB_SIZE} | settings
    size, inner = config["hidden_size"], config["intermediate_size"]
    layer = {
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (size,)),
        "self_attn.q_proj": (size, 2 * size),
        **{f"self_attn.{name}_proj": (size // 2, 2 * size) for name in "kv"},
        "self_attn.o_proj": (size, size),
        **{f"mlp.{name}_proj": (inner, size) for name in ("gate", "up")},
        "mlp.down_proj": (size, inner),
    }
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (size, 3 * size), "norm": (size,)}
    if config.get("norm_before_fc"):
        shapes["input_norm"] = (3 * size,)
    if tokens:
        shapes["lm_head"] = (tokens, size)
    torch.manual_seed(0)
    tensors = {f"{n}.weight": 0.15 * torch.randn(s) + (len(s) == 1) for n, s in shapes.items()}
    if 0 < tokens < VOCAB_SIZE:
        tensors["d2t"] = torch.randperm(VOCAB_SIZE)[:tokens].sort().values - torch.arange(tokens)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
