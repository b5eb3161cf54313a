"""DFlash heads with random weights, and their logits."""

import json

import torch
from safetensors.torch import save_file

from draftmesh_kernels import Span
from support.checkpoints import SIZES
from support.models import cache_for, features_of

BLOCK, MASK = 6, 7
LAYERS = SIZES | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6}


def write_head(folder, taps=(0, 1), own=None, **settings):
    """In z-lab's format. `own` goes into its dflash_config."""
    own = {"mask_token_id": MASK, "target_layer_ids": taps} | (own or {})
    config = LAYERS | {"architectures": ["DFlashDraftModel"], "block_size": BLOCK} | settings
    size, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"fc": (size, len(taps) * size), "hidden_norm": (size,), "norm": (size,)}
    layer = {
        "input_layernorm": (size,),
        "post_attention_layernorm": (size,),
        "self_attn.q_proj": (queries, size),
        "self_attn.k_proj": (keys, size),
        "self_attn.v_proj": (keys, size),
        "self_attn.o_proj": (size, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "mlp.gate_proj": (inner, size),
        "mlp.up_proj": (inner, size),
        "mlp.down_proj": (size, inner),
    }
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    save_file(
        {
            f"{n}.weight": 0.15 * torch.randn(shape) + (len(shape) == 1)
            for n, shape in shapes.items()
        },
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(config | {"dflash_config": own}))
    return folder


def block_logits(loaded, tokens, rows=None, features=None):
    """Of the guesses that follow the tokens."""
    head, anchor = loaded.head, len(tokens) - 1
    end = anchor + (rows or head.spec.block_size)
    cache, blocks = cache_for(head, end), range(end // 16 + 1)
    features = features_of(loaded.model, tokens[:-1]) if features is None else features
    head.store(features, [Span(blocks, 0, anchor)], cache)
    return head.logits(head.forward(tokens[-1:], [Span(blocks, anchor, end)], cache))
