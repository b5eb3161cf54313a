"""Small checkpoints with the head sizes that FlashInfer takes."""

import torch

from support.checkpoints import edit_json, edit_weights, write_checkpoint


def write_llama(folder):
    return write_checkpoint(folder, head_dim=64, initializer_range=0.08)


def write_deepseek(folder):
    """With an MTP layer. A token takes every expert, so that rounding cannot change its choice."""
    write_checkpoint(
        folder,
        "DeepseekV3",
        initializer_range=0.05,
        num_key_value_heads=4,
        kv_lora_rank=512,
        q_lora_rank=32,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        first_k_dense_replace=1,
        moe_intermediate_size=24,
        n_routed_experts=4,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
    )

    def add_head(tensors):
        head = "model.layers.2."
        for name in [name for name in tensors if name.startswith("model.layers.1.")]:
            tensors[name.replace("model.layers.1.", head)] = tensors[name].clone()
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{head}{norm}.weight"] = tensors["model.norm.weight"].clone()
        tensors[f"{head}eh_proj.weight"] = 0.05 * torch.randn(64, 128).bfloat16()

    edit_weights(folder, add_head)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder
