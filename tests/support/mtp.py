"""Checkpoints with an MTP layer, for the families of which transformers writes none."""

import json

import torch

from support.checkpoints import edit_json, edit_weights
from support.families import VARIANTS

# Each ends in what becomes its MTP layer.
WITH_MTP = {name: VARIANTS[name] for name in ("sparse-deepseek", "glm5")} | {
    "glm4.7-flash": VARIANTS["glm4.7-flash"] | {"num_hidden_layers": 3},
    "nemotron3": VARIANTS["nemotron3"]
    | {"layers_block_type": ["linear_attention", *["full_attention", "moe"] * 2]},
}


def last_layers_as_mtp(folder):
    """Renames them as they are published. Returns the weights that it adds around them."""
    config = json.loads((folder / "config.json").read_text())
    blocks, size = config.get("layers_block_type"), config["hidden_size"]
    count = len(blocks) - 2 if blocks else config["num_hidden_layers"] - 1
    own = {name: 1 + 0.2 * torch.randn(size) for name in ("enorm", "hnorm", "norm")}
    own["eh_proj"] = 0.1 * torch.randn(size, 2 * size)
    first = "mtp.layers.0" if blocks else f"model.layers.{count}"
    last_norm = "mtp.layers.1.final_layernorm" if blocks else f"{first}.shared_head.norm"

    def rename(tensors):
        for number in range(2 if blocks else 0):
            old = f"backbone.layers.{count + number}."
            for name in [name for name in tensors if name.startswith(old)]:
                tensors[name.replace(old, f"mtp.layers.{number}.")] = tensors.pop(name)
        for name, weight in own.items():
            tensors[f"{last_norm if name == 'norm' else f'{first}.{name}'}.weight"] = weight

    edit_weights(folder, rename)
    lists = ("layers_block_type", "layer_types", "mlp_layer_types", "indexer_types")
    shorter = {key: config[key][:count] for key in lists if key in config}
    edit_json(
        folder / "config.json", num_hidden_layers=count, num_nextn_predict_layers=1, **shorter
    )
    return own
