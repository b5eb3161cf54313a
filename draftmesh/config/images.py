"""The flags of a verifier's image encoder."""

from dataclasses import dataclass
from typing import Annotated

from draftmesh.config.flags import flag
from draftmesh.config.values import File, between


@dataclass(frozen=True, kw_only=True)
class ImageFlags:
    max_image_tokens: Annotated[int, between(0, 32768)] = flag(
        4096, "a larger image is scaled down, if the model allows; 0 loads no encoder"
    )
    mmproj: File | None = flag(
        None, "a GGUF file with the image encoder (default: the one published with the model)"
    )
    found_mmproj: str | None = None  # by `serve`: the Hub's may lie in another folder
