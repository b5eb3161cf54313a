"""Refuses a GGUF file with metadata that nothing has read, unless that is known to be harmless."""

import re
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.header import Header

# By the reason. A key that starts with a dot is the architecture's own.
_HARMLESS = {
    "it describes the file, or its tokenizer": r"(GGUF|general|split|tokenizer)\..*",
    "it says who made the file, and how": (
        r"(quantize|imatrix|training|mradermacher|unsloth)\..*"
        r"|\w.*[._](author|by|at|on|date|url|license|source|comment|description|commit)"
    ),
    "the tensors say the same": (
        r"\.(vocab_size|expert_shared_feed_forward_length|full_attention_interval|ssm\..*)"
        r"|\.attention\.(value_length(_swa)?|recurrent_layers)"
    ),
    "it is for images or audio": r"\.((vision|audio)\..*|.*deepstack.*)",
    "llama.cpp reads it for no architecture of ours": (
        r"\.(use_parallel_residual|tensor_data_layout|attention\.layer_norm_epsilon)"
    ),
    "it only qualifies another key": r".*\.(temperature_length|original_context_length)",
}
_SIGMOID_ROUTED = ("glm4_moe", "minimax_m2", "nemotron_h")
_IS_HARMLESS = re.compile("|".join(_HARMLESS.values()))


def require_all_read(header: Header, config: dict[str, Any]) -> None:
    """Call once `config` has been made from the header."""
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # The values that say what we compute anyway. For any other key, those that switch it off.
    plain = {
        ".attention.causal": (config["model_type"] != "bert",),
        ".expert_gating_func": (0, 2 if config["model_type"] in _SIGMOID_ROUTED else 1),
        ".rope.dimension_count": (head_dim,),
        ".rope.dimension_count_swa": (header.get(".attention.key_length_swa", head_dim),),
        ".rope.freq_base_swa": (config.get("rope_theta", 1e4),),
        ".rope.scaling.attn_factor": (1,),
        # Granite has no rope where this is false.
        ".rope.scaling.finetuned": (True, "granite" in header.architecture),
        ".rope.scaling.factor": (0, 1),
        ".rope.scaling.type": ("none", "longrope"),
        ".rope.scaling.yarn_ext_factor": (1, -1),
    }
    for name in header.unread():
        key = name.removeprefix(header.architecture)
        if not _IS_HARMLESS.fullmatch(key) and header.get(name) not in plain.get(key, (0,)):
            raise DraftmeshError(
                f"{header.path} sets {name}, which is not supported; use a file without it, or if "
                "it changes no result, drop it with `gguf-new-metadata --remove-metadata`"
            )
