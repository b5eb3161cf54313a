"""Reads a DFlash head's config.json, as `speculators` writes it or as z-lab does."""

from dataclasses import dataclass, replace
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import common, read_family
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import AttentionSpec, ModelConfig

_NAMES = ("dflash", "DFlashDraftModel", "DFlashSpeculator")
# Settings of DFlash's successors. Such a head would load without its extra parts, and guess badly.
_EXTENSIONS = (
    "attention_sink_bias",
    "attention_value_scale",
    "conv_kernel_size",
    "markov_rank",
    "projector_type",
)


@dataclass(frozen=True)
class DFlashSpec:
    """A draft block is the anchor, which is the sequence's last token, and then mask tokens."""

    block_size: int
    mask_token: int
    sample_from_anchor: bool  # each row guesses the token after its own, so the anchor's does too
    # Whether a row sees only the rows before it, in the layers without a window and with one:
    causal_full: bool
    causal_sliding: bool
    embedding_scale: float

    @property
    def first_guess(self) -> int:
        """The row that guesses the token after the anchor."""
        return 0 if self.sample_from_anchor else 1


def is_dflash(raw: dict[str, Any]) -> bool:
    return "dflash_config" in raw or "aux_hidden_state_layer_ids" in raw


def parse_dflash(
    fields: Fields, target: ModelConfig
) -> tuple[ModelConfig, tuple[int, ...], DFlashSpec]:
    """Its layers, the target's layers whose inputs it reads, and its draft block."""
    # speculators nests the layers' config, and z-lab the rest.
    nested = fields.get("transformer_layer_config", dict)
    fields = fields.overriding(**fields.get("dflash_config", dict, {}))
    _require_plain(fields)
    layers = _layers(replace(fields, values=nested) if nested else fields)
    if nested:
        taps = fields.integers("aux_hidden_state_layer_ids")
        causal = False, not fields.flag("sliding_window_non_causal")
    else:  # z-lab's numbers are those of the layers whose outputs it reads
        outputs = fields.integers("target_layer_ids") or _spread(len(layers.layers), target)
        taps = tuple(layer + 1 for layer in outputs)
        stated = fields.get("is_causal", bool, fields.get("causal", bool))
        causal = (False, True) if stated is None else (stated, stated)
    if not taps:
        raise fields.invalid("aux_hidden_state_layer_ids is missing")
    mask_token = fields.get("mask_token_id", int)
    if mask_token is None or not 0 <= mask_token < layers.vocab_size:
        raise fields.invalid(f"mask_token_id is {mask_token}")
    spec = DFlashSpec(
        fields.size("block_size"),
        mask_token,
        fields.flag("sample_from_anchor"),
        *causal,
        # speculators copies the target's table. z-lab calls its module, which in Gemma scales.
        embedding_scale=1.0 if nested else target.embedding_scale,
    )
    if spec.block_size <= spec.first_guess:
        raise fields.invalid(f"a block_size of {spec.block_size} leaves no token to guess")
    return layers, taps, spec


def _require_plain(fields: Fields) -> None:
    names = [fields.get("speculators_model_type", str), *fields.get("architectures", list, [])]
    others = [name for name in names if name and name not in _NAMES]
    if others := others or [key for key in _EXTENSIONS if fields.values.get(key)]:
        raise DraftmeshError(
            f"the head {fields.model} is an unsupported variant of DFlash ({others[0]}); "
            "use a plain DFlash head, or train one with `draftmesh train-head --kind dflash`"
        )


def _spread(count: int, target: ModelConfig) -> tuple[int, ...]:
    """z-lab's default: that many of the target's layers, from the second to the third last."""
    layers = len(target.layers)
    if count == 1:
        return (layers // 2,)
    return tuple(round(1 + number * (layers - 4) / (count - 1)) for number in range(count))


def _layers(fields: Fields) -> ModelConfig:
    """They are Qwen3's, whatever `model_type` says."""
    fields = fields.with_defaults(head_dim=common.head_dim(fields))
    config = read_family(fields.overriding(architectures=["qwen3"]))
    windows = fields.overriding(
        sliding_window=fields.count("swa_window_size") or common.sliding_window(fields)
    )
    kinds = [common.layer_type(fields, number, False) for number in range(len(config.layers))]
    if fields.flag("use_swa") and "sliding_attention" not in kinds:
        kinds = ["sliding_attention"] * len(kinds)
    layers = []
    for layer, kind in zip(config.layers, kinds, strict=True):
        attention = layer.attention
        assert isinstance(attention, AttentionSpec)
        attention = replace(
            attention,
            cache=replace(attention.cache, window=common.window_of(windows, kind)),
            rope=replace(attention.rope, interleaved=not fields.flag("is_neox_style", True)),
        )
        # The head applies that norm itself: the context's keys and values come from another.
        layers.append(replace(layer, attention=attention, before_attention=None))
    return replace(config, layers=tuple(layers))
