"""Reads the rotary embedding's settings, as any release of transformers wrote them."""

import math
from collections.abc import Mapping
from dataclasses import replace

from draftmesh.errors import DraftmeshError
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import RopeSpec

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": (),
    "proportional": ("factor",),
    "yarn": ("factor",),
}
_OPTIONAL = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")
_ORIGINAL = "original_max_position_embeddings"
OUTER_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_ALIASES = {"mrope": "default"}
# These count as read whatever the type is, since transformers too passes over other types' keys.
_KEYS = ("rope_type", "type", *_REQUIRED["llama3"], *_OPTIONAL, "short_factor", "long_factor")


def read_rope(
    fields: Fields, head_dim: int, partial: bool = False, aliases: Mapping[str, str] | None = None
) -> RopeSpec:
    """`partial` is for families that follow `partial_rotary_factor`; `aliases` rename types."""
    # transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    values = {key: fields.values.get(key) for key in OUTER_KEYS}
    values |= fields.get("rope_parameters", dict, {})
    scaling = fields.get("rope_scaling", dict, {})
    kind = str((scaling or values).get("rope_type") or (scaling or values).get("type") or "default")
    kind = {**_ALIASES, **(aliases or {})}.get(kind, kind)
    rope = replace(fields, values=values | scaling)
    rope.read.update(_KEYS)
    share = rope.number("partial_rotary_factor", 1)
    size = int(head_dim * share)
    if kind == "proportional":
        size, rope = size - size % 2, rope.with_defaults(factor=1)
    elif share != 1 and not partial:
        kind = "partial"
    if kind not in _REQUIRED:
        raise DraftmeshError(
            f"{fields.model} has the unsupported rope type {kind}; "
            f"use a model with one of {', '.join(_REQUIRED)}"
        )
    if size % 2 or size > head_dim:
        raise fields.invalid(f"rope cannot turn {size} of a head's {head_dim} elements")
    length = fields.size("max_position_embeddings")
    given = [*_REQUIRED[kind], *(key for key in _OPTIONAL if rope.values.get(key))]
    spec = RopeSpec(
        head_dim,
        size,
        kind,
        theta=rope.number("rope_theta", 10000),
        original_length=fields.size(_ORIGINAL, rope.size(_ORIGINAL, length)),
        truncate=rope.flag("truncate", True),
    )
    spec = replace(spec, **{key: rope.number(key) for key in given})  # type: ignore[arg-type]
    if sections := rope.integers("mrope_section"):
        spec = _with_sections(spec, sections, rope)
    if kind == "yarn" and not spec.attention_factor:
        spec = _times_attn_factor(spec, rope.number("attn_factor", 1))
    if kind != "longrope":
        return spec
    short, long = rope.numbers("short_factor"), rope.numbers("long_factor")
    if not len(short) == len(long) == size // 2:
        raise fields.invalid(f"rope type longrope needs {size // 2} short and long factors")
    factor = rope.number("factor", length / spec.original_length)
    return replace(spec, factor=factor, short_factor=short, long_factor=long)


def _with_sections(spec: RopeSpec, sections: tuple[int, ...], rope: Fields) -> RopeSpec:
    """GGUF files have a fourth section, which is empty."""
    alternate, pairs = rope.flag("mrope_interleaved"), spec.size // 2
    if len(sections) < 3 or any(sections[3:]) or not (alternate or sum(sections) == pairs):
        raise rope.invalid(f"mrope_section must share {pairs} pairs among three axes")
    return replace(spec, sections=sections[:3], sections_alternate=alternate)


def _times_attn_factor(spec: RopeSpec, factor: float) -> RopeSpec:
    """vLLM's `attn_factor` multiplies YaRN's magnitude; transformers' `attention_factor` sets it.

    llama.cpp's converter writes both to one key, so a factor that is the magnitude is the second.
    """
    if factor == 1:
        return spec
    is_magnitude = math.isclose(factor, spec.magnitude, rel_tol=1e-4)
    return replace(spec, attention_factor=factor if is_magnitude else factor * spec.magnitude)


def of_layer_type(fields: Fields, layer_type: str) -> Fields:
    """For a family with a rope for each type of layer. Older configs scale only the global one."""
    parameters = fields.within("rope_parameters")
    parameters.require(rope_type="default")  # beside the types of layers, it would hold for none
    scaling = fields.values.get("rope_scaling") if layer_type == "full_attention" else None
    own = parameters.get(layer_type, dict)
    return fields.overriding(rope_parameters=own, rope_scaling=scaling)
