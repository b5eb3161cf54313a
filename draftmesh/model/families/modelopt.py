"""The settings of NVIDIA's ModelOpt, as `quantization_config` or hf_quant_config.json has them."""

import fnmatch
import re

from draftmesh.model.families.fields import Fields
from draftmesh.model.families.multimodal import text_name
from draftmesh.model.spec import LayerSpec, LinearSpec
from draftmesh.model.spec_parts import parts

CONFIG = "hf_quant_config.json"
# That a weight takes in memory, by `quant_algo`.
BITS = {"FP8": 8.0, "FP8_PER_CHANNEL_PER_TOKEN": 8.0, "NVFP4": 4.625, "W4A16_NVFP4": 4.625}
_MIXED, _FLOAT_BITS = "MIXED_PRECISION", 16


def is_modelopt(fields: Fields) -> bool:
    """Older checkpoints name no method."""
    unnamed = "modelopt" if "quant_algo" in fields.values else ""
    return fields.get("quant_method", str, unnamed) in ("modelopt", "modelopt_mixed")


def algorithms(fields: Fields) -> set[str]:
    """There are none if only the cache was quantised."""
    return set(_by_module(fields).values())


def mean_bits(fields: Fields, layers: tuple[LayerSpec, ...]) -> float:
    """Attention often stays in floats, and can be a third of the weights."""
    by_module = _by_module(fields)
    excluded = fields.get("exclude_modules", list) or fields.get("ignore", list, [])
    is_excluded = re.compile("|".join(fnmatch.translate(text_name(str(n))) for n in excluded))

    def bits(name: str) -> float:
        if is_excluded.fullmatch(name):
            return _FLOAT_BITS
        while name and name not in by_module:
            name = name.rpartition(".")[0]
        return BITS.get(by_module.get(name, ""), _FLOAT_BITS)

    sizes = [
        (part.weights * copies, bits(f"model.layers.{number}.{part.name.format(0)}"))
        for number, layer in enumerate(layers)
        for part, copies in parts(layer)
        if isinstance(part, LinearSpec)
    ]
    return sum(count * each for count, each in sizes) / sum(count for count, _ in sizes)


def _by_module(fields: Fields) -> dict[str, str]:
    """A module's algorithm holds for those within it. The empty name is the whole model's."""
    if (algorithm := fields.get("quant_algo", str)) != _MIXED:
        return {"": algorithm} if algorithm else {}
    modules = fields.within("quantized_layers")
    return {text_name(n): modules.within(n).get("quant_algo", str, "") for n in modules.values}
