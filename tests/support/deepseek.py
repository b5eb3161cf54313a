"""A small DeepSeek-V3 that transformers trains on generated text, so that its MTP predicts."""

import random

import torch
import transformers
from tokenizers import Tokenizer
from transformers.modeling_layers import MtpModel

from support.checkpoints import SIZES, V3, edit_weights, write_tokenizer

_PARTS = (
    ["the drafter", "the verifier", "the gateway", "speculation"],
    ["guesses the next", "checks them in one pass and", "never changes which", "changes how fast"],
    ["tokens come, ", "tokens, so that ", "tokens and "],
)
_STEPS, _BATCH, _LENGTH = 150, 6, 64


def generated_text(rng, sentences):
    return "".join(" ".join(map(rng.choice, _PARTS)) for _ in range(sentences))


def prompt_of(folder, length, seed=0):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(generated_text(random.Random(seed), length)).ids[:length]


def their_mtp(model, tokens):
    """The model's logits; then the MTP layer's logits and states, from slot 1 on."""
    main, mtp = model
    output = main(tokens, output_hidden_states=True, use_cache=False)
    positions = torch.arange(1, tokens.shape[1])[None]
    states = mtp.forward_layer(0, output.hidden_states[-1][:, :-1], positions, None, tokens[:, 1:])
    return output.logits, main.lm_head(states), states


def read_with_transformers(folder):
    main = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # transformers knows the MTP layer by its number in the full-size model.
    main._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{main.config.num_hidden_layers}.*"]
    return main, MtpModel.from_pretrained(main)


def write_trained(folder, settings=V3, steps=_STEPS):
    """`settings` may be those of another family with DeepSeek's MTP layer."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    write_tokenizer(folder)
    sizes = SIZES | settings | {"initializer_range": 0.05, "first_k_dense_replace": 1}
    config = getattr(transformers, f"{sizes.pop('family')}Config")(**sizes)
    main = transformers.AutoModelForCausalLM.from_config(config)
    mtp = MtpModel(main, 1)
    mtp.layers[0].mtp_block = type(main.model.layers[1])(config, 1)  # with experts
    mtp.layers[0].mtp_block.load_state_dict(main.model.layers[1].state_dict())
    optimizer = torch.optim.Adam(dict.fromkeys([*main.parameters(), *mtp.parameters()]), lr=6e-3)
    loss = torch.nn.functional.cross_entropy
    text, rng = torch.tensor(prompt_of(folder, 4000)), random.Random(0)
    for _ in range(steps):
        tokens = torch.stack([text[at:][:_LENGTH] for at in rng.sample(range(3900), _BATCH)])
        logits, guesses, _ = their_mtp((main, mtp), tokens)
        (
            loss(logits[:, :-1].mT, tokens[:, 1:]) + loss(guesses[:, :-1].mT, tokens[:, 2:])
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    main.save_pretrained(folder)
    edit_weights(folder, lambda tensors: tensors.update(_as_published(mtp.layers[0], config)))
    return folder


def _as_published(layer, config):
    tensors = {
        name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): tensor
        for name, tensor in layer.state_dict().items()
    }
    stacks = (
        *tensors.pop("mlp.experts.gate_up_proj").chunk(2, 1),
        tensors.pop("mlp.experts.down_proj"),
    )
    for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
        tensors |= {f"mlp.experts.{n}.{part}_proj.weight": each for n, each in enumerate(stack)}
    return {
        f"model.layers.{config.num_hidden_layers}.{name}": t.clone() for name, t in tensors.items()
    }
