"""What a family reads its image encoder from, and the parts that families share."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.families.fields import Fields
from draftmesh.model.vision.spec import PixelsSpec
from draftmesh.v1.common_pb2 import ImageInput

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow numbers them
_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Source:
    config: Fields  # the whole config.json
    processor: Fields  # the image processor's settings
    tensors: Collection[str]
    text_size: int  # the text model's hidden size
    max_tokens: int  # for one image

    def prefix_of(self, ending: str) -> str:
        """Versions of transformers nest the encoder under different names."""
        for name in sorted(self.tensors):
            if name.endswith(ending) and "audio" not in name:
                return name.removesuffix(ending)
        raise DraftmeshError(f"its encoder lacks the tensor {ending}; use the whole checkpoint")

    def image_input(self, resample: int, **fields: Any) -> ImageInput:
        if (given := self.processor.get("resample", int, resample)) not in range(6):
            raise self.processor.unsupported("resample", given)
        return ImageInput(resample=given, **fields)

    def pixels(self, normalized: bool = True) -> PixelsSpec:
        """`normalized` is the processor's default."""
        fields = self.processor
        scale = fields.number("rescale_factor", 1 / 255) if fields.flag("do_rescale", True) else 1
        if not fields.flag("do_normalize", normalized):
            return PixelsSpec(scale, (0, 0, 0), (1, 1, 1))
        return PixelsSpec(
            scale, _by_channel(fields, "image_mean"), _by_channel(fields, "image_std")
        )


def _by_channel(fields: Fields, key: str) -> tuple[float, ...]:
    given = fields.get(key, list | float, 0.5)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(isinstance(value, int | float) for value in values):
        raise fields.unsupported(key, given)
    return tuple(values)


def activation(fields: Fields) -> str:
    if (name := fields.get("hidden_act", str, "gelu_pytorch_tanh")) not in _ACTIVATIONS:
        raise fields.unsupported("hidden_act", name)
    return _ACTIVATIONS[name]
