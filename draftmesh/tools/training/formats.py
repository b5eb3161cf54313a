"""A new head's config.json. An EAGLE-3 or DFlash head's is that of the `speculators` package."""

import math
from typing import Any

import torch
from torch import Tensor

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import FORMAT_VERSIONS, RECORD, default_taps
from draftmesh.model.decoder import Decoder
from draftmesh.model.spec import RecurrentSpec
from draftmesh.tools.training.answers import Answer
from draftmesh.tools.training.trainable import SPREAD

_MOST_TOKENS = 32000  # in an EAGLE-3 or DFlash head's vocabulary
_DFLASH_BLOCK = 8
_QK_NORM = 1.5  # the weight of its norms of queries and keys, which bounds how sharp attention is
_LEAST_FREQUENCY = 0.08  # of the rope pairs that tell near positions apart, in radians a token


def new_head(
    kind: str, target: Checkpoint, identity: str, model: Decoder, answers: list[Answer]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config, and the tensors that training leaves as they are."""
    config, block = target.config, _block(target)
    version = FORMAT_VERSIONS[kind]
    record = {RECORD: {"version": version, "model": target.name, "identity": identity}}
    if kind == "mtp":
        return block | record, {}
    seen = torch.cat(
        [tokens.flatten() for a in answers for tokens in (a.tokens, a.choices)]
    ).bincount(minlength=config.vocab_size)
    tokens = seen.topk(min(_MOST_TOKENS, int(seen.count_nonzero()))).indices.sort().values
    fixed = {
        "d2t": tokens - torch.arange(len(tokens)),
        "t2d": torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, tokens, True),
        "lm_head.weight": model.output_rows(tokens.tolist()).cpu(),
    }
    architectures = target.files.json("config.json").get("architectures", [])
    guesses = _DFLASH_BLOCK if kind == "dflash" else 3
    raw = record | {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": guesses}],
            "verifier": {"name_or_path": target.name, "architectures": architectures},
        },
        "draft_vocab_size": len(tokens),
    }
    if kind == "dflash":
        block |= {"model_type": "qwen3", "attention_bias": True}
        fixed |= {f"layers.0.self_attn.{name}": t for name, t in _looking_back(block).items()}
        return raw | {
            "architectures": ["DFlashDraftModel"],
            "transformer_layer_config": block,
            "aux_hidden_state_layer_ids": default_taps(config),
            "block_size": _DFLASH_BLOCK,
            # The rarest token that came up. One that never does may have an embedding of zeros.
            "mask_token_id": int(tokens[seen[tokens].argmin()]),
            "sample_from_anchor": True,  # which saves a row
        }, fixed
    # Without them, `speculators` may run on uninitialised memory instead of the target's.
    fixed["embed_tokens.weight"] = model.embeddings.embed(range(config.vocab_size)).cpu()
    return raw | {
        "architectures": ["Eagle3DraftModel"],
        "transformer_layer_config": block,
        "eagle_aux_hidden_state_layer_ids": default_taps(config),
        # The tapped states differ in size by orders of magnitude, which a short run cannot learn.
        "fc_norm": True,
        "norm_before_residual": False,
        "norm_output": True,
    }, fixed


def _looking_back(block: dict[str, Any]) -> dict[str, Tensor]:
    """Biases with which a DFlash layer's heads start out attending one, two or three tokens back.

    The target's features reach a row through attention alone, which a short run is slow to aim.
    """
    size, kv_heads = block["head_dim"], block["num_key_value_heads"]
    frequencies = block["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    pairs = (frequencies > _LEAST_FREQUENCY).float()
    # Twice as long as what a new matrix adds to it.
    pairs *= 2 * SPREAD * math.sqrt(block["hidden_size"] * size) / pairs.norm()
    angles = -torch.outer(1 + torch.arange(block["num_attention_heads"]) % 3, frequencies)
    return {
        "q_proj.bias": torch.cat([pairs * angles.cos(), pairs * angles.sin()], 1).flatten(),
        "k_proj.bias": torch.cat([pairs, 0 * pairs]).repeat(kv_heads),
        "v_proj.bias": torch.zeros(kv_heads * size),
        "o_proj.bias": torch.zeros(block["hidden_size"]),
        # A layer takes these in when it is built, so they could not be learned.
        "q_norm.weight": torch.full([size], _QK_NORM),
        "k_norm.weight": torch.full([size], _QK_NORM),
    }


def _block(target: Checkpoint) -> dict[str, Any]:
    """One Llama layer of the target's width, whatever the target's own layers are."""
    config, specs = target.config, target.config.attentions().values()
    attention = next(each for each in specs if not isinstance(each, RecurrentSpec))
    cache, inner = attention.cache, target.text_config.get("intermediate_size") or math.inf
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": min(inner, 4 * config.hidden_size),
        "num_attention_heads": cache.heads,
        "num_key_value_heads": math.gcd(2, cache.heads) if cache.latent else cache.kv_heads,
        "head_dim": 2 * attention.rope.size if cache.latent else cache.head_dim,
        "max_position_embeddings": config.max_length,
        "rms_norm_eps": config.last_norm.eps,
        "rope_theta": attention.rope.theta,
    }
