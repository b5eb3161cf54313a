"""Targets with heads that mostly agree with them, without training.

A target's next token depends chiefly on its last one, and its head is given that dependence. Both
also depend a little on the context, so a head that misread its cache would draft otherwise.
"""

import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm

from support.assistants import write_assistant
from support.checkpoints import SIZES, VOCAB_SIZE, edit_weights, write_checkpoint
from support.deepseek import write_trained
from support.dflash import DFLASH2, DSPARK, MASK, write_head
from support.eagle3 import write_eagle3
from support.families import GEMMA4_LARGE, VARIANTS
from support.gguf_files import write_gguf_dspark

SIZE = SIZES["hidden_size"]
_SHARPNESS = 4  # of the logits. Among even choices, a tree would grow wide and not deep


def _scale(folder, endings, factor):
    """Returns the folder's tensors."""
    edit_weights(folder, lambda all_: [all_[n].mul_(factor) for n in all_ if n.endswith(endings)])
    return load_file(folder / "model.safetensors")


def _quiet(folder):
    return _scale(folder, ("o_proj.weight", "down_proj.weight"), 0.01)


def _llama(root):
    """Its tensors, and two tables whose product is roughly the logits after each token."""
    _quiet(write_checkpoint(root / "model", dtype=torch.float32))
    tensors = _scale(root / "model", ("lm_head.weight",), _SHARPNESS)
    last = rms_norm(tensors["model.embed_tokens.weight"], [SIZE], tensors["model.norm.weight"])
    return tensors, last, tensors["lm_head.weight"]


def _replace(folder, **tensors):
    edit_weights(folder, lambda all_: all_.update({n: t.clone() for n, t in tensors.items()}))


def dspark_gguf(root):
    _, last, output = _llama(root)
    head = write_head(root / "head", **DSPARK | {"own": {"markov_rank": SIZE}})
    markov = {"markov_head.markov_w1.weight": last, "markov_head.markov_w2.weight": output}
    _replace(head, **markov, **{"norm.weight": torch.full([SIZE], 0.05)})
    return root / "model", f"dspark:{write_gguf_dspark(head, root / 'head.gguf', 'Q8_0')}"


def dflash2(root):
    tensors, last, output = _llama(root)
    own = DFLASH2["own"] | {"selector_rank": SIZE, "selector_top_k": VOCAB_SIZE}
    _quiet(head := write_head(root / "head", **DFLASH2 | {"own": own}))
    state = 0.05 * rms_norm(tensors["model.embed_tokens.weight"][MASK], [SIZE])  # of any mask row
    selector = {
        "predecessor_codebook": last,
        "successor_codebook": output,
        "hidden_projection.weight": torch.outer(torch.ones(SIZE), state) / state.square().sum(),
    }
    selector = {f"candidate_selector.{name}": tensor for name, tensor in selector.items()}
    _replace(head, **selector, **{"norm.weight": torch.full([SIZE], 0.05)})
    return root / "model", f"dflash:{head}"


def eagle3_borrowing(root):
    """Its attention copies the token's embedding: each query prefers its own key by far."""
    tensors, *_ = _llama(root)
    sizes = {"num_key_value_heads": 4, "norm_before_residual": True}
    _quiet(head := write_eagle3(root / "head", tokens=0, **sizes))
    of_token = torch.eye(SIZE, 2 * SIZE)
    attention = {"q": 9 * of_token, "k": of_token, "v": of_token, "o": torch.eye(SIZE)}
    own = {f"midlayer.self_attn.{name}_proj.weight": each for name, each in attention.items()}
    own |= {"midlayer.input_layernorm.weight": torch.ones(SIZE)}
    own |= {"midlayer.hidden_norm.weight": torch.full([SIZE], 0.05)}
    _replace(head, **own, **{"norm.weight": tensors["model.norm.weight"]})
    return root / "model", f"eagle3:{head}"


def assistant(root):
    """It has its target's MLPs."""
    settings = GEMMA4_LARGE | {"family": "Gemma4Text", "hidden_size_per_layer_input": 0}
    layers = {"num_hidden_layers": 2, "layer_types": settings["layer_types"], "hidden_size": SIZE}
    model = write_checkpoint(root / "model", **settings, tie_word_embeddings=False)
    head = write_assistant(root / "head", settings, layers)
    _scale(model, ("lm_head.weight",), _SHARPNESS)
    attention = ("post_attention_layernorm.weight",)
    theirs, own = _scale(model, attention, 0.07), _scale(head, attention, 0.07)
    copied = {name: theirs[name] for name in own if name in theirs and "self_attn" not in name}
    copied["model.embed_tokens.weight"] = theirs["lm_head.weight"]
    copied["pre_projection.weight"] = (
        torch.eye(SIZE, 2 * SIZE) + 0.03 * own["pre_projection.weight"]
    )
    _replace(head, **copied)
    return model, f"assistant:{head}"


def glm(root):
    return write_trained(root, VARIANTS["glm4.5"]), "mtp"


PAIRS = {
    "dflash2": dflash2,
    "dspark-gguf": dspark_gguf,
    "assistant": assistant,
    "eagle3-borrowing": eagle3_borrowing,
    "glm4.5": glm,
}
