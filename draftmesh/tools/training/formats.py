"""A new head's config.json. An EAGLE-3 head's is that of the `speculators` package."""

import math
from typing import Any

import torch
from torch import Tensor

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import FORMAT_VERSION, RECORD, default_taps
from draftmesh.model.decoder import Decoder
from draftmesh.tools.training.answers import Answer

_MOST_TOKENS = 32000  # in an EAGLE-3 head's vocabulary


def new_head(
    kind: str, target: Checkpoint, identity: str, model: Decoder, answers: list[Answer]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config, and the tensors that training leaves as they are."""
    config, block = target.config, _block(target)
    record = {RECORD: {"version": FORMAT_VERSION, "model": target.name, "identity": identity}}
    if kind == "mtp":
        return block | record, {}
    seen = torch.cat(
        [tokens.flatten() for a in answers for tokens in (a.tokens, a.choices)]
    ).bincount(minlength=config.vocab_size)
    tokens = seen.topk(min(_MOST_TOKENS, int(seen.count_nonzero()))).indices.sort().values
    fixed = {
        "d2t": tokens - torch.arange(len(tokens)),
        "t2d": torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, tokens, True),
        # Without them, `speculators` may run on uninitialised memory instead of the target's.
        "embed_tokens.weight": model.embeddings.embed(range(config.vocab_size)).cpu(),
        "lm_head.weight": model.output_rows(tokens.tolist()).cpu(),
    }
    architectures = target.files.json("config.json").get("architectures", [])
    return record | {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": target.name, "architectures": architectures},
        },
        "transformer_layer_config": block,
        "draft_vocab_size": len(tokens),
        "eagle_aux_hidden_state_layer_ids": default_taps(config),
        # The tapped states differ in size by orders of magnitude, which a short run cannot learn.
        "fc_norm": True,
        "norm_before_residual": False,
        "norm_output": True,
    }, fixed


def _block(target: Checkpoint) -> dict[str, Any]:
    """One Llama layer of the target's width, whatever the target's own layers are."""
    config, attention = target.config, target.config.layers[0].attention
    cache, inner = attention.cache, target.text_config["intermediate_size"]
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
