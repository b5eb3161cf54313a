"""The values of flags that stand in for a part of a checkpoint's files."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from draftmesh.config.values import json_object, spelt
from draftmesh.runtime.limits import check_sampling
from draftmesh.v1.common_pb2 import Sampling

_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_KEYS = (*_SETTINGS, "max_new_tokens", "do_sample", "suppress_tokens")
_SUPPRESSED = -100  # the bias of a token that the model must not write; a request can override it


def sampling_defaults(config: Mapping[str, Any], vocab_size: int) -> Sampling:
    """Reads a generation_config.json. Raises ValueError or TypeError."""
    settings: dict[str, Any] = {name: config.get(name) for name in _SETTINGS}
    settings["logit_bias"] = dict.fromkeys(config.get("suppress_tokens") or (), _SUPPRESSED)
    defaults = Sampling(temperature=1, n=1)
    defaults.MergeFrom(Sampling(max_tokens=config.get("max_new_tokens"), **settings))
    check_sampling(defaults, vocab_size)
    if config.get("do_sample") is False:
        defaults.temperature = 0
    return defaults


def _config(text: str) -> str:
    """Its keys are sorted, so that nodes can compare it."""
    return json.dumps(json_object(text), sort_keys=True)


def _generation_config(text: str) -> str:
    config = json_object(text)
    if config.keys() - set(_KEYS) or not isinstance(config.get("do_sample"), bool | None):
        raise ValueError
    try:
        sampling_defaults(config, vocab_size=2**31 - 1)
    except TypeError:
        raise ValueError from None
    return json.dumps(config)


_A_CONFIG = 'a JSON object of config.json\'s keys, such as {"rope_theta": 1000000}'
_DEFAULTS = (
    'a JSON object such as {"temperature": 0.6}, with values that a request could give, '
    f"and no keys but {', '.join(_KEYS)}"
)
ConfigOverrides = Annotated[str, spelt("JSON", _A_CONFIG, _config)]
GenerationOverrides = Annotated[str, spelt("JSON", _DEFAULTS, _generation_config)]
