"""A head's GGUF file, presented as the folder that llama.cpp's converter made it from."""

import copy
import re
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.dflash import MASK_EMBEDDING
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.config import Config, model_config
from draftmesh.model.checkpoint.gguf.header import Header
from draftmesh.model.checkpoint.gguf.names import Source, sources

# The tensors that a model's file would not have, by the architecture. `{}` is a layer's number.
# None is for those that are not used.
_OWN: dict[str, dict[str, str | None]] = {
    "eagle3": {
        "fc.weight": "fc.weight",
        "d2t": "d2t",
        "enc.output_norm.weight": "input_norm.weight",
        "blk.{}.attn_norm_2.weight": "layers.{}.hidden_norm.weight",
    },
    "dflash": {
        "fc.weight": "fc.weight",
        "d2t": "d2t",
        "enc.output_norm.weight": "hidden_norm.weight",
        "markov_w1.weight": "markov_head.markov_w1.weight",
        "markov_w2.weight": "markov_head.markov_w2.weight",
        "conf_proj.weight": None,
        "conf_proj.bias": None,
        "selector_predecessor.weight": "candidate_selector.predecessor_codebook.weight",
        "selector_successor.weight": "candidate_selector.successor_codebook.weight",
        "selector_hidden.weight": "candidate_selector.hidden_projection.weight",
        "blk.{}.attn_conv_base": "layers.{}.attention_conv.base_kernel",
        "blk.{}.attn_conv_proj.weight": "layers.{}.attention_conv.kernel_projection.weight",
        "blk.{}.ffn_conv_base": "layers.{}.mlp_conv.base_kernel",
        "blk.{}.ffn_conv_proj.weight": "layers.{}.mlp_conv.kernel_projection.weight",
    },
    "gemma4-assistant": {
        "nextn.pre_projection.weight": "pre_projection.weight",
        "nextn.post_projection.weight": "post_projection.weight",
        # No key says how many clusters are active, so every token gets its logit.
        "masked_embd_centroids.weight": None,
        "masked_embd_ordering": None,
        "masked_embd_ordering.weight": None,
    },
}
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


def _head_config(header: Header) -> Config:
    return _CONFIGS.get(header.architecture, _mtp)(header)


class GgufHeadFiles(GgufFiles):
    """Of any other architecture than those above, it is a model's MTP layer without the model."""

    _writers: ClassVar = {"config.json": _head_config}

    @cached_property
    def sources(self) -> dict[str, Source]:
        config, own = self.json("config.json"), _OWN.get(self.header.architecture, {})
        found, rest = {}, copy.copy(self.header)
        rest.tensors = {}
        for name, stored in self.header.tensors.items():
            layer = re.match(r"blk\.(\d+)", name)
            if (pattern := re.sub(r"^blk\.\d+", "blk.{}", name)) not in own:
                rest.tensors[name] = stored
            elif original := own[pattern]:
                found[original.format(layer and layer[1])] = Source(stored.shape, (stored,))
        if "mask_token_id" in config and (table := rest.tensors.get("token_embd.weight")):
            # The converter writes a head's own mask vector into a copy of the embeddings.
            row = table.cut(config["mask_token_id"])[1].cut(1)[0]
            found[MASK_EMBEDDING] = Source(row.shape[1:], (row,))
        like_a_models = sources(rest, config.get("text_config", config))
        wrapper = "model." if self.header.architecture in ("eagle3", "dflash") else ""
        return found | {name.removeprefix(wrapper): each for name, each in like_a_models.items()}


def _vocab_size(header: Header) -> int:
    """The target's. A head that borrows its embeddings may have no tensor of that size."""
    for name in ("token_embd", "markov_w1", "selector_predecessor"):
        if table := header.tensors.get(f"{name}.weight"):
            return table.shape[0]
    return int(header.get(".vocab_size", 0) or len(header.get("tokenizer.ggml.tokens")))


def _draft_vocabulary(header: Header) -> Config:
    return {"draft_vocab_size": header.tensors["d2t"].shape[0]} if "d2t" in header.tensors else {}


def _eagle3(header: Header) -> Config:
    own = _draft_vocabulary(header) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_aux_hidden_state_layer_ids": header.get(".target_layers"),
        "target_hidden_size": header.get(".target_hidden_size", None),
        "norm_before_residual": header.get(".norm_before_residual", False),
        "norm_before_fc": header.get(".norm_before_fc", False),
    }
    return model_config(header, "llama", vocab_size=_vocab_size(header)) | own


def _dflash(header: Header) -> Config:
    """Also DFlash 2 and DSpark, which have further tensors."""
    tensors, markov = header.tensors, header.tensors.get("markov_w1.weight")
    header.get(".has_confidence_head", False)
    pattern = header.get(".attention.sliding_window_pattern", [])
    own: Config = _draft_vocabulary(header) | {
        "architectures": ["DFlashDraftModel"],
        "aux_hidden_state_layer_ids": header.get(".target_layers"),
        "block_size": header.get(".block_size"),
        "mask_token_id": header.get("tokenizer.ggml.mask_token_id"),
        "sample_from_anchor": header.get(".sample_from_anchor", bool(markov)),
        "is_causal": header.get(".attention.causal", None),
        "hidden_act": header.get(".hidden_activation", "silu"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "markov_rank": markov.shape[1] if markov else 0,
        **{key: header.get(f".{key}", None) for key in _DFLASH2_KEYS},
    }
    config: Config = model_config(header, "qwen3", vocab_size=_vocab_size(header)) | own
    config.pop("mrope_section", None)  # only M-RoPE's time axis: a plain rope
    config["input_embedding_scale"] = config.pop("embedding_multiplier", None)
    config["output_multiplier"] = config.pop("logits_scaling", None)
    if "blk.0.post_ffw_norm.weight" not in tensors:
        return config
    rope: Config = {"rope_type": "default"}
    if "rope_freqs.weight" in tensors:
        divisors = header.floats("rope_freqs.weight")  # vast for the pairs that do not turn
        turning = divisors.count(1) / len(divisors)
        rope = {"rope_type": "proportional", "partial_rotary_factor": turning}
    return config | {
        "architectures": ["Gemma4DSparkModel"],
        "model_type": "gemma4_text",
        "layer_types": own["layer_types"] or ["full_attention"] * config["num_hidden_layers"],
        "hidden_activation": own["hidden_act"],
        "global_head_dim": config["head_dim"],
        "attention_k_eq_v": "blk.0.attn_v.weight" not in tensors,
        "rope_scaling": None,
        "rope_parameters": {"full_attention": rope, "sliding_attention": rope},
    }


def _assistant(header: Header) -> Config:
    """All of its layers count as MTP layers."""
    wide, layers = header.get(".embedding_length_out"), header.get(".block_count")
    text = model_config(header, "gemma4", num_hidden_layers=layers, num_nextn_predict_layers=0)
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": wide,
        "quantization_config": text["quantization_config"],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }


def _mtp(header: Header) -> Config:
    """The whole model's config."""
    first = header.get(".block_count") - header.get(".nextn_predict_layers", 0)
    if f"blk.{first}.nextn.enorm.weight" not in header.tensors:
        raise DraftmeshError(
            f"{header.path} is no draft head; give a head's file, "
            "or --drafter model:MODEL for a whole model"
        )
    return model_config(header)


_CONFIGS: dict[str, Callable[[Header], Config]] = {
    "eagle3": _eagle3,
    "dflash": _dflash,
    "gemma4-assistant": _assistant,
}
