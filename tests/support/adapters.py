"""LoRA adapters with random weights, written and run by PEFT."""

import peft
import torch
from transformers import AutoModelForCausalLM

LLAMA = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _base(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_adapter(base, folder, seed=0, spread=0.04, **config):
    config = {"r": 4, "lora_alpha": 6, "target_modules": LLAMA} | config
    model = peft.get_peft_model(_base(base), peft.LoraConfig(task_type="CAUSAL_LM", **config))
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:  # B starts as zeros, which hides faults
            parameter.data.normal_(std=spread)
        elif "modules_to_save" in name:
            parameter.data += spread * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logits(base, adapter, tokens):
    return peft.PeftModel.from_pretrained(_base(base), adapter)(torch.tensor([tokens])).logits[0]
