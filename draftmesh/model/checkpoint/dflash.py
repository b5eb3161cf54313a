"""Reads the config.json of a DFlash, DFlash 2 or DSpark head.

`speculators` nests the layers' settings. z-lab and SpecForge nest the rest, and DeepSpec nothing.
"""

from dataclasses import dataclass, replace
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import common, read_family
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import AttentionSpec, LinearSpec, ModelConfig

# A head may have a vector of its own for the mask token: as a tensor, or in a file beside the rest.
MASK_EMBEDDING, MASK_FILE = "mask_embedding", "mask_embedding.pt"
_DFLASH = ("dflash", "DFlashDraftModel", "DFlashSpeculator")
_DFLASH2 = ("dflash2", "DFlash2DraftModel")
_DSPARK = (
    "dspark",
    "DSparkDraftModel",
    "DSparkSpeculator",
    "Qwen3DSparkModel",
    "Gemma4DSparkModel",
)
# Settings of other successors. Such a head would load without its extra parts, and guess badly.
_EXTENSIONS = ("attention_sink_bias", "attention_value_scale")


@dataclass(frozen=True)
class ConvolutionSpec:
    """DFlash 2's, around a layer's attention or its MLP; see `Kernels.convolve_blocks`."""

    base: str  # the whole name of a tensor `[before and after, taps, size]`
    taps: int
    deltas: LinearSpec  # gives `[before and after, taps, groups]`


@dataclass(frozen=True)
class SelectorSpec:
    """DFlash 2's. A candidate gains `sum(predecessor * projection(state) * successor)`."""

    top_k: int
    predecessors: LinearSpec
    successors: LinearSpec
    projection: LinearSpec


@dataclass(frozen=True)
class MarkovSpec:
    """DSpark's. The logits gain `output(embeddings[the token before])`."""

    embeddings: LinearSpec
    output: LinearSpec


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
    convolutions: tuple[ConvolutionSpec, ...] = ()  # in each layer: attention's and the MLP's
    correction: SelectorSpec | MarkovSpec | None = None  # of a depth's logits, by the token before

    @property
    def first_guess(self) -> int:
        """The row that guesses the token after the anchor."""
        return 0 if self.sample_from_anchor else 1


def is_dflash(raw: dict[str, Any]) -> bool:
    deepspecs = "mask_token_id" in raw and "target_layer_ids" in raw
    return deepspecs or "dflash_config" in raw or "aux_hidden_state_layer_ids" in raw


def parse_dflash(
    fields: Fields, target: ModelConfig
) -> tuple[ModelConfig, tuple[int, ...], DFlashSpec]:
    """Its layers, the target's layers whose inputs it reads, and its draft block."""
    nested = fields.get("transformer_layer_config", dict)
    fields = fields.overriding(**fields.get("dflash_config", dict, {}))
    names = _variant_names(fields)
    if (mode := fields.get("attention_mode", str, "gqa")) not in ("gqa", "mha"):  # SpecForge's
        raise unsupported_variant(fields, "DFlash", f"attention_mode {mode}")
    layers = _layers(layer_fields(fields))
    if nested:
        taps = fields.integers("aux_hidden_state_layer_ids")
        non_causal = fields.flag("sliding_window_non_causal", bool(names & {*_DFLASH2}))
        causal = False, not non_causal
    else:  # the others' numbers are those of the layers whose outputs it reads
        outputs = fields.integers("target_layer_ids") or _spread(len(layers.layers), target)
        taps = fields.integers("aux_hidden_state_layer_ids") or tuple(n + 1 for n in outputs)
        stated = fields.get("is_causal", bool, fields.get("causal", bool))
        causal = (False, True) if stated is None else (stated, stated)
    if not taps:
        raise fields.invalid("aux_hidden_state_layer_ids is missing")
    mask_token = fields.get("mask_token_id", int)
    if mask_token is None or not 0 <= mask_token < layers.vocab_size:
        raise fields.invalid(f"mask_token_id is {mask_token}")
    from_anchor = bool(names & {*_DSPARK}) and "aux_hidden_state_layer_ids" not in fields.values
    # speculators copies the target's table. The others call its module, which in Gemma scales.
    embedding_scale = 1.0 if nested else target.embedding_scale
    is_second = bool(names & {*_DFLASH2} or fields.count("conv_kernel_size"))
    spec = DFlashSpec(
        fields.size("block_size"),
        mask_token,
        fields.flag("sample_from_anchor", from_anchor),
        *causal,
        fields.number("input_embedding_scale", embedding_scale),
        _convolutions(fields, layers) if is_second else (),
        (_selector if is_second else _markov)(fields, layers),
    )
    if spec.block_size <= spec.first_guess:
        raise fields.invalid(f"a block_size of {spec.block_size} leaves no token to guess")
    return _with_logits(fields, layers, spec, target), taps, spec


def layer_fields(fields: Fields) -> Fields:
    """A head's settings for its layers. A quantiser writes its own beside those, not among them."""
    if nested := fields.get("transformer_layer_config", dict):
        storage = fields.get("quantization_config", dict)
        return replace(fields, values=nested).with_defaults(quantization_config=storage)
    return fields


def gemma4_layers(fields: Fields) -> ModelConfig | None:
    """DeepSpec's heads for Gemma 4 have its layers, under a copy of the target's settings."""
    if not str(fields.architecture()).startswith("Gemma4"):
        return None
    plain = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    fields = fields.overriding(architectures=["gemma4_text"], **plain)
    if "global_head_dim" in fields.values:  # the other entry is by the target's layers
        own = {key: value for key, value in fields.values.items() if key != "per_layer_config"}
        fields = replace(fields, values=own)
    return read_family(fields)


def unsupported_variant(fields: Fields, method: str, cause: object) -> DraftmeshError:
    return DraftmeshError(
        f"the head {fields.model} is an unsupported variant of {method} ({cause}); "
        "use an EAGLE-3, DFlash, DFlash 2 or DSpark head, or train one with `draftmesh train-head`"
    )


def _variant_names(fields: Fields) -> set[str]:
    """All that the config calls it."""
    names = [*fields.get("architectures", list, []), fields.get("speculators_model_type", str)]
    names = [str(name) for name in (*names, fields.get("projector_type", str)) if name]
    others = [name for name in names if name not in (*_DFLASH, *_DFLASH2, *_DSPARK)]
    if others := others or [key for key in _EXTENSIONS if fields.values.get(key)]:
        raise unsupported_variant(fields, "DFlash", others[0])
    return set(names)


def _convolutions(fields: Fields, layers: ModelConfig) -> tuple[ConvolutionSpec, ...]:
    taps, group = fields.size("conv_kernel_size"), fields.size("conv_group_size")
    if (size := layers.hidden_size) % group:
        raise fields.invalid(f"a conv_group_size of {group} does not divide {size}")
    if fields.count("markov_rank"):
        raise unsupported_variant(fields, "DFlash 2", "markov_rank")
    if layers.layers[0].after_attention:
        raise unsupported_variant(fields, "DFlash 2", "Gemma's layers")
    outputs = 2 * taps * size // group
    return tuple(
        ConvolutionSpec(
            f"{name}.base_kernel", taps, LinearSpec(f"{name}.kernel_projection", outputs, size)
        )
        for name in ("attention_conv", "mlp_conv")
    )


def _selector(fields: Fields, layers: ModelConfig) -> SelectorSpec:
    rank, top_k = fields.size("selector_rank"), fields.size("selector_top_k")
    if top_k > fields.size("draft_vocab_size", layers.vocab_size):
        raise fields.invalid(f"selector_top_k is {top_k}")
    predecessors, successors = (
        LinearSpec(f"candidate_selector.{name}_codebook", layers.vocab_size, rank)
        for name in ("predecessor", "successor")
    )
    projection = LinearSpec("candidate_selector.hidden_projection", rank, layers.hidden_size)
    return SelectorSpec(top_k, predecessors, successors, projection)


def _markov(fields: Fields, layers: ModelConfig) -> MarkovSpec | None:
    if not (rank := fields.count("markov_rank")):
        return None
    if (kind := fields.get("markov_head_type", str, "vanilla")) != "vanilla":
        raise unsupported_variant(fields, "DSpark", f"markov_head_type {kind}")
    outputs = fields.count("draft_vocab_size") or layers.vocab_size
    return MarkovSpec(
        LinearSpec("markov_head.markov_w1", layers.vocab_size, rank),
        LinearSpec("markov_head.markov_w2", outputs, rank),
    )


def _with_logits(
    fields: Fields, layers: ModelConfig, spec: DFlashSpec, target: ModelConfig
) -> ModelConfig:
    """The target's multiplier and cap come with its output layer, unless the head has its own.

    A correction was trained on the head's logits as its config has them, so there they do not.
    """
    borrows = fields.count("draft_vocab_size") in (0, layers.vocab_size)
    like = target if borrows and not spec.correction else layers
    capped = fields.values.get("final_logit_softcapping")
    return replace(
        layers,
        logit_scale=fields.number("output_multiplier", like.logit_scale),
        logit_cap=fields.number("final_logit_softcapping") if capped else like.logit_cap,
    )


def _spread(count: int, target: ModelConfig) -> tuple[int, ...]:
    """z-lab's default: that many of the target's layers, from the second to the third last."""
    layers = len(target.layers)
    if count == 1:
        return (layers // 2,)
    return tuple(round(1 + number * (layers - 4) / (count - 1)) for number in range(count))


def _layers(fields: Fields) -> ModelConfig:
    """But for DeepSpec's Gemma 4, they are Qwen3's, whatever `model_type` says."""
    fields = fields.with_defaults(head_dim=common.head_dim(fields))
    config = gemma4_layers(fields) or read_family(fields.overriding(architectures=["qwen3"]))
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
