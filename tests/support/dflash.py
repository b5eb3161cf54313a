"""DFlash heads with random weights, and their logits."""

import json

import torch
from safetensors.torch import save_file

from draftmesh_kernels import Span
from support.checkpoints import SIZES
from support.models import cache_for, features_of

BLOCK, MASK = 6, 7
LAYERS = SIZES | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "own": {
        "conv_kernel_size": 3,
        "conv_group_size": 16,
        "selector_rank": 32,
        "selector_top_k": 12,
    },
}
DSPARK = {"architectures": ["DSparkDraftModel"], "own": {"markov_rank": 32}}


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
    if width := own.get("conv_kernel_size"):
        deltas = 2 * width * size // own["conv_group_size"]
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = (2, width, size)
            layer[f"{name}.kernel_projection"] = (deltas, size)
    if rank := own.get("selector_rank"):
        shapes["candidate_selector.hidden_projection"] = (rank, size)
        for name in ("predecessor", "successor"):
            shapes[f"candidate_selector.{name}_codebook"] = (config["vocab_size"], rank)
    if rank := own.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{n}": (config["vocab_size"], rank) for n in (1, 2)}
        shapes["confidence_head.proj"] = (1, size + rank)
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    tensors = {}
    for name, shape in shapes.items():
        suffix = "" if name.endswith(("_kernel", "_codebook")) else ".weight"
        tensors[name + suffix] = 0.15 * torch.randn(shape) + (len(shape) == 1)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"dflash_config": own}))
    return folder


def block_logits(loaded, tokens, rows=None, features=None, guesses=None):
    """Of the guesses that follow the tokens. Given those `guesses`, with the head's correction."""
    head, anchor = loaded.head, len(tokens) - 1
    end = anchor + (rows or head.spec.block_size)
    cache, blocks = cache_for(head, end), range(end // 16 + 1)
    features = features_of(loaded.model, tokens[:-1]) if features is None else features
    head.store(features, [Span(blocks, 0, anchor)], cache)
    logits = head.logits(states := head.forward(tokens[-1:], [Span(blocks, anchor, end)], cache))
    if guesses is None or not head.correction:
        return logits
    previous = [tokens[-1], *guesses][: len(logits)]
    return head.correction.logits(head.correction.by_depth(states, logits), previous)
