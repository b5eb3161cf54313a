"""Qwen3.5 and Qwen3-Next checkpoints as they are published, and transformers' view of their MTP."""

import copy

import torch
import transformers
from safetensors.torch import load_file

from support.checkpoints import edit_json, edit_weights, write_checkpoint
from support.families import QWEN3_5

_OUTER_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def write_hybrid(folder, **settings):
    """With an MTP layer, which transformers does not write. By default a dense Qwen3.5."""
    write_checkpoint(folder, **QWEN3_5 | settings)
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    last, size = f"layers.{config.layer_types.index('full_attention')}.", config.hidden_size

    def add(tensors):
        for name, tensor in list(tensors.items()):
            if last in name and "visual" not in name:
                own = tensor + 0.03 * torch.randn_like(tensor)
                tensors[f"mtp.layers.0.{name.partition(last)[2]}"] = own
        tensors["mtp.fc.weight"] = (0.1 * torch.randn(size, 2 * size)).to(own.dtype)
        tensors |= {
            f"mtp.{n}.weight": (0.2 * torch.randn(size)).to(own.dtype) for n in _OUTER_NORMS
        }

    edit_weights(folder, add)
    if config.model_type != "qwen3_next" and "wrapper" not in settings:
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return folder


def stack_experts(tensors):
    """For `edit_weights`. Qwen3.5's experts are published in two stacks a layer."""
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        stack = first.removesuffix(".0.down_proj.weight")
        numbers = range(sum(name.startswith(f"{stack}.") for name in tensors) // 3)
        gate, up, down = (
            torch.stack([tensors.pop(f"{stack}.{n}.{part}_proj.weight") for n in numbers])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stack}.gate_up_proj": torch.cat([gate, up], 1), f"{stack}.down_proj": down}


@torch.no_grad()
def their_mtp_logits(folder, tokens):
    """transformers' own layer, norms and rope, joined as vLLM joins them. From slot 1 on."""
    main = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tensors = {name: t.float() for name, t in load_file(folder / "model.safetensors").items()}
    stack_experts(tensors)
    config = copy.deepcopy(main.model.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    config.mlp_only_layers = []
    mtp = type(main.model)(config)
    mtp.load_state_dict(
        {n: tensors[f"mtp.{n}"] for n in mtp.state_dict() if "embed" not in n}, False
    )

    def normed(x, name):
        norm = copy.deepcopy(mtp.norm)
        norm.weight.copy_(tensors[f"mtp.pre_fc_norm_{name}.weight"])
        return norm(x)

    ids = torch.tensor([tokens])
    hidden = normed(main.model(ids[:, :-1]).last_hidden_state, "hidden")
    both = torch.cat([normed(main.model.embed_tokens(ids[:, 1:]), "embedding"), hidden], -1)
    states = mtp(inputs_embeds=both @ tensors["mtp.fc.weight"].T, use_cache=False)
    return main.lm_head(states.last_hidden_state)[0]
