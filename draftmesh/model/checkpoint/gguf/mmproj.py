"""An `mmproj` file, which holds a GGUF model's image encoder, as the checkpoint that it was."""

import re
from pathlib import Path
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.header import Header
from draftmesh.model.checkpoint.gguf.names import Source
from draftmesh.model.checkpoint.remote import Remote

Json = dict[str, Any]

# By llama.cpp's type of projector.
_MODEL_TYPES = {
    "gemma3": "gemma3",
    "gemma4uv": "gemma4_unified",
    "gemma4v": "gemma4",
    "idefics3": "idefics3",
    "qwen3vl_merger": "qwen3_vl",
}
# For each family: where its layers are, and its modules by their names in the file.
_SIGLIP = {
    "v.blk": "encoder.layers",
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    "mm.model.fc": "modality_projection.proj",
    "mm.soft_emb_norm": "mm_soft_emb_norm",
    "mm.input_projection.weight": "mm_input_projection_weight",
    **{f"attn_{n}": f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")},
    **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
}
_QWEN = {
    "v.blk": "blocks",
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    **{"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"},
    **{"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"},
    **{"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
}
_GEMMA4_MATRICES = {
    **{f"attn_{n}": f"self_attn.{n[0]}_proj" for n in ("q", "k", "v", "out")},
    **{f"ffn_{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")},
}
_GEMMA4 = {
    "v.blk": "encoder.layers",
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    **{"v.std_bias": "std_bias", "v.std_scale": "std_scale"},
    "mm.input_projection": "embedding_projection",
    **_GEMMA4_MATRICES,
    **{f"{name}.weight": f"{module}.linear.weight" for name, module in _GEMMA4_MATRICES.items()},
    **{f"attn_{n}_norm": f"self_attn.{n}_norm" for n in ("q", "k")},
    **{"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"},
    **{"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"},
}
_UNIFIED = {
    "v.patch_embd": "patch_dense",
    "v.position_embd.weight": "pos_embedding",
    **{"v.patch_norm.1": "patch_ln1", "v.patch_norm.2": "patch_ln2", "v.patch_norm.3": "pos_norm"},
    "mm.input_projection": "embedding_projection",
}
_MODULES = {
    "gemma3": _SIGLIP,
    "gemma4": _GEMMA4,
    "gemma4_unified": _UNIFIED,
    "idefics3": _SIGLIP,
    "qwen3_vl": _QWEN,
}
_SECOND_FRAME = "v.patch_embd.weight.1"
# The file does not say which of Gemma 4's models attend causally within an image: E2B and E4B.
_CAUSAL_GEMMA4_SIZES = (1536, 2560)


class Mmproj:
    def __init__(self, path: Path, remote: tuple[Remote, int] | None = None) -> None:
        """With `remote`, which has its size too, the file has yet to be downloaded to `path`."""
        self.path, self._remote = path, remote
        # Older files give their type as clip-vision.
        self._header = Header([path], {path: remote} if remote else {}, ("mmproj", "clip-vision"))
        kind = self._get("projector_type", self._header.get("clip.projector_type", None))
        if kind not in _MODEL_TYPES:
            raise DraftmeshError(
                f"{path} holds an encoder of the type {kind}; use one of {', '.join(_MODEL_TYPES)}"
            )
        self.model_type = _MODEL_TYPES[kind]
        self.text_size: int = self._header.get("clip.vision.projection_dim")
        stacked = self._get("is_deepstack_layers", [])
        self._deepstack = [number for number, has in enumerate(stacked) if has]
        self.sources = self._sources()

    def download(self) -> None:
        if self._remote:
            self._remote[0].download()
            self._remote = None

    def config(self) -> Json:
        """What config.json would say of the encoder."""
        hidden, side, patch, heads, layers = (
            self._header.get(f"clip.vision.{key}")
            for key in (
                *("embedding_length", "image_size", "patch_size"),
                *("attention.head_count", "block_count"),
            )
        )
        eps = self._get("attention.layer_norm_epsilon", 1e-6)
        merge = self._get("projector.scale_factor")
        vision = {
            **{"hidden_size": hidden, "mm_embed_dim": hidden},
            **{"image_size": side, "patch_size": patch},
            **{"num_hidden_layers": layers, "depth": layers},
            **{"num_attention_heads": heads, "num_heads": heads},
            **{"layer_norm_eps": eps, "rms_norm_eps": eps},
            "intermediate_size": self._get("feed_forward_length"),
            "spatial_merge_size": self._get("spatial_merge_size"),
            "deepstack_visual_indexes": self._deepstack,
            "pooling_kernel_size": merge,
            "standardize": "std_bias" in self.sources,
            "use_clipped_linears": any(name.endswith("input_min") for name in self.sources),
        }
        if table := self._header.tensors.get("v.position_embd.weight"):
            keys = ("num_position_embeddings", "position_embedding_size", "mm_posemb_size")
            vision |= dict.fromkeys(keys, table.shape[-2])
        if keys_norm := self._header.tensors.get("v.blk.0.attn_k_norm.weight"):
            kv_heads = self._header.tensors["v.blk.0.attn_k.weight"].rows // keys_norm.shape[0]
            vision |= {"head_dim": keys_norm.shape[0], "num_key_value_heads": kv_heads}
        causal = self.text_size in _CAUSAL_GEMMA4_SIZES
        return {
            "model_type": self.model_type,
            "vision_config": vision,
            "text_config": {"use_bidirectional_attention": None if causal else "vision"},
            "scale_factor": merge,
            "mm_tokens_per_image": (side // (patch or 1) // (merge or 4)) ** 2,
        }

    def processor(self) -> Json:
        """What preprocessor_config.json would say."""
        settings = {"image_mean": self._get("image_mean"), "image_std": self._get("image_std")}
        if self.model_type == "idefics3":
            longest = self._get("preproc_image_size", self._get("image_size"))
            return settings | {"size": {"longest_edge": longest}}
        return settings | {f"{n}_pixels": self._get(f"image_{n}_pixels") for n in ("min", "max")}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._header.get(f"clip.vision.{key}", default)

    def _sources(self) -> dict[str, Source]:
        tensors, modules = self._header.tensors, dict(_MODULES[self.model_type])
        for number, layer in enumerate(self._deepstack):
            for part, module in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
                modules[f"v.deepstack.{layer}.{part}"] = f"deepstack_merger_list.{number}.{module}"
        # SigLIP's first files have the two matrices of each MLP under each other's names.
        up, hidden = tensors.get("v.blk.0.ffn_up.weight"), self._get("embedding_length")
        if up and up.shape[-1] != hidden:
            modules |= {"ffn_up": modules["ffn_down"], "ffn_down": modules["ffn_up"]}
        found = {}
        for name, stored in tensors.items():
            if name == _SECOND_FRAME or name.startswith(("a.", "mm.a.")):  # those are for audio
                continue
            shape, pieces = stored.shape, [stored]
            if name == "v.patch_embd.weight" and _SECOND_FRAME in tensors:
                shape, pieces = (*shape[:2], 2, *shape[2:]), [stored, tensors[_SECOND_FRAME]]
            elif name == "v.patch_embd.weight" and self.model_type == "gemma4":
                shape = (shape[0], stored.rows * shape[-1] // shape[0])
            elif name.endswith(("put_min", "put_max")):
                shape = ()
            plus_one = name == "mm.soft_emb_norm.weight"
            found[self._renamed(name, modules)] = Source(shape, tuple(pieces), plus_one=plus_one)
        return found

    def _renamed(self, name: str, modules: dict[str, str]) -> str:
        prefix, own = "", name
        if (inner := re.fullmatch(r"v\.blk\.(\d+)\.(.+)", name)) and "v.blk" in modules:
            prefix, own = f"{modules['v.blk']}.{inner[1]}.", inner[2]
        module, _, part = own.rpartition(".")
        if own not in modules and module not in modules:
            raise DraftmeshError(
                f"{self.path} has the tensor {name}, which an encoder of its type does not have; "
                "use another mmproj file"
            )
        return prefix + (modules.get(own) or f"{modules[module]}.{part}")
