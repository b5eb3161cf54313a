"""Lays --hf-overrides over a config.json."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.families.rope import OUTER_KEYS

Config = dict[str, Any]
_TEXT = "text_config"
_PARTS = (_TEXT, "vision_config")  # configs of their own, so their other keys stay
_OF_A_WRAPPER = ("architectures", "model_type", *_PARTS)
_SCALINGS = ("rope_parameters", "rope_scaling")


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A key takes the place of the config's, and null removes it.

    The text model's keys hold with or without `text_config` around them, since a model's GGUF file
    has a flat config where its checkpoint has a nested one.
    """
    own = {key: value for key, value in overrides.items() if key not in _PARTS}
    parts = {key: overrides[key] for key in _PARTS if key in overrides}
    for key, value in parts.items():
        if not isinstance(value, dict):
            raise DraftmeshError(f"--hf-overrides has a {key} that is no JSON object; give one")
    if isinstance(config.get(_TEXT), dict):
        of_text = {key: value for key, value in own.items() if key not in _OF_A_WRAPPER}
        parts[_TEXT] = of_text | parts.get(_TEXT, {})
        own |= {
            key: value
            for key, value in parts[_TEXT].items()
            if key in config.keys() - _OF_A_WRAPPER
        }
    else:
        own |= parts.pop(_TEXT, {})
    merged = {key: _replaced(config.get(key) or {}, values) for key, values in parts.items()}
    return _replaced(config, own) | merged


def _replaced(config: Config, overrides: Config) -> Config:
    for key in overrides.keys() - config.keys():
        meant = get_close_matches(key, config, cutoff=0.9)
        if meant and not key.endswith("_token_id"):
            raise DraftmeshError(
                f"--hf-overrides has {key}, which the config lacks; did you mean {meant[0]}?"
            )
    config = _with_room_for_rope(config, overrides) | overrides
    return {key: value for key, value in config.items() if overrides.get(key, True) is not None}


def _with_room_for_rope(config: Config, overrides: Config) -> Config:
    """A rope has two spellings, and an override in either must win over the config's in the other.

    A new scaling keeps the base frequency, as transformers 4 wrote that beside it.
    """
    stored = {key: config[key] for key in _SCALINGS if isinstance(config.get(key), dict)}
    if by_layer := stored.get("rope_parameters", {}).get("full_attention"):
        given = {key: overrides[key] for key in OUTER_KEYS if key in overrides}
        ropes = stored["rope_parameters"] | {"full_attention": by_layer | given}
        return config | {"rope_parameters": ropes}
    if overrides.keys().isdisjoint((*_SCALINGS, *OUTER_KEYS)):
        return config
    config = dict(config)
    for name, rope in stored.items():
        config |= {key: value for key, value in rope.items() if key in OUTER_KEYS}
        config[name] = {key: value for key, value in rope.items() if key not in OUTER_KEYS}
        if not overrides.keys().isdisjoint(_SCALINGS):
            del config[name]
    return config
