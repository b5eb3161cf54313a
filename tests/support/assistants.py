"""Gemma 4's assistants with random weights, as transformers writes and runs them."""

import torch
import transformers

from draftmesh_kernels import Span
from support.checkpoints import SIZES, VOCAB_SIZE

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3}
_OF_TARGET = (
    "head_dim",
    "global_head_dim",
    "sliding_window",
    "attention_k_eq_v",
    "num_global_key_value_heads",
)


def write_assistant(folder, target, layers=None, **settings):
    """`target` has its target's settings. It is narrower, and has fewer query heads."""
    family = target["family"].removesuffix("Text")
    text = SIZES | {key: target[key] for key in _OF_TARGET if key in target}
    text |= {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    text["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
    if family == "Gemma4":
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = getattr(transformers, f"{family}AssistantConfig")(
        text_config=getattr(transformers, f"{family}TextConfig")(**text | (layers or {})),
        **{"backbone_hidden_size": SIZES["hidden_size"]} | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(VOCAB_SIZE))
        else:
            tensor.copy_(0.15 * torch.randn_like(tensor) + (tensor.dim() == 1))
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def their_logits(main, assistant, tokens, depths, window):
    """Of a greedy chain of guesses, as `generate` drafts it after a step of one token."""
    output = main(
        torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True
    )
    shared = dict(output.shared_kv_states)
    shared["sliding_attention"] = [each[:, :, -window:] for each in shared["sliding_attention"]]
    token, state, logits = torch.tensor([tokens[-1:]]), output.hidden_states[-1][:, -1:], []
    for _ in range(depths):
        step = assistant(
            inputs_embeds=torch.cat([main.get_input_embeddings()(token), state], -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )
        token, state = step.logits.argmax(-1), step.last_hidden_state
        logits.append(step.logits[0, 0])
    return torch.stack(logits)


def assistant_logits(loaded, tokens, guesses=()):
    """After the tokens, and then after each of a chain of guesses."""
    model, head, end = loaded.model, loaded.head, len(tokens)
    blocks = range(end // 16 + 1)
    shape = (len(blocks), model.passes.block_bytes(16))
    memory = torch.zeros(shape, dtype=torch.uint8, device=model.kernels.device)
    features = model.forward(
        tokens[:-1], [Span(blocks, 0, end - 1)], model.passes.cache(memory, 16)
    )
    state, cache, rows = head.states(features[-1:]), head.passes.cache(memory, 16), []
    for token in (tokens[-1], *guesses):
        normed, state = head.forward([token], state, [Span(blocks, end - 1, end)], cache)
        rows.append(head.output.logits(normed))
    return torch.cat(rows)
