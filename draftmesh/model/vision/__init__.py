"""Image encoders. A file for each family reads its config into a VisionSpec. Needs no torch."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from draftmesh.config.images import ImageFlags
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.locate_mmproj import locate_mmproj
from draftmesh.model.checkpoint.gguf.mmproj import Mmproj
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.multimodal import wrapper_type
from draftmesh.model.vision import gemma4, qwen3_vl, siglip
from draftmesh.model.vision.source import Source
from draftmesh.model.vision.spec import VisionSpec

log = logging.getLogger(__name__)

# By the `model_type` of the whole checkpoint.
FAMILIES: dict[str, Callable[[Source], VisionSpec]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.unified,
    "idefics3": siglip.smolvlm,
    "qwen3_5": qwen3_vl.qwen3_vl,
    "qwen3_5_moe": qwen3_vl.qwen3_vl,
    "qwen3_vl": qwen3_vl.qwen3_vl,
    "qwen3_vl_moe": qwen3_vl.qwen3_vl,
    "smolvlm": siglip.smolvlm,
}


class Vision(NamedTuple):
    spec: VisionSpec
    mmproj: Mmproj | None = None  # has the weights, if the checkpoint does not


def find_vision(
    checkpoint: Checkpoint, flags: ImageFlags, max_model_len: int | None, warn: bool = True
) -> Vision | None:
    """None if the checkpoint has no encoder that can run. It then serves as a text model.

    One image gets half of the context at most.
    """
    max_tokens = min(flags.max_image_tokens, (max_model_len or checkpoint.config.max_length) // 2)
    if not max_tokens:
        return None
    if flags.mmproj:
        return _of_mmproj(checkpoint, Mmproj(Path(flags.mmproj)), max_tokens)
    try:
        if not isinstance(checkpoint.files, GgufFiles):
            return _of_checkpoint(checkpoint, max_tokens)
        mmproj = locate_mmproj(checkpoint.files)
        if not mmproj and flags.found_mmproj:
            mmproj = Mmproj(Path(flags.found_mmproj))
        return _of_mmproj(checkpoint, mmproj, max_tokens) if mmproj else None
    except DraftmeshError as error:
        if warn:
            warn_text_only(checkpoint, str(error))
        return None


def warn_text_only(checkpoint: Checkpoint, cause: str) -> None:
    log.warning("%s will read no images: %s", checkpoint.name, cause)


def _of_checkpoint(checkpoint: Checkpoint, max_tokens: int) -> Vision | None:
    files = checkpoint.files
    if not (config := files.json("config.json")).get("vision_config"):
        return None
    nested = Fields(files.json("processor_config.json"), checkpoint.name).within("image_processor")
    processor = files.json("preprocessor_config.json") | nested.values
    return Vision(_spec(checkpoint, config, processor, checkpoint.tensor_names, max_tokens))


def _of_mmproj(checkpoint: Checkpoint, mmproj: Mmproj, max_tokens: int) -> Vision:
    if mmproj.text_size != checkpoint.config.hidden_size:
        raise DraftmeshError(
            f"{mmproj.path} is for a model of hidden size {mmproj.text_size}, not "
            f"{checkpoint.config.hidden_size}; give the model's own with --mmproj"
        )
    spec = _spec(checkpoint, mmproj.config(), mmproj.processor(), mmproj.sources, max_tokens)
    # llama.cpp's converter gives every family's patches and tables of positions one layout.
    positions = spec.positions
    if positions.axes_dimension == 1:
        size, axes, hidden = positions.shape
        positions = replace(positions, shape=(axes, size, hidden), axes_dimension=0)
    pixels = replace(spec.pixels, channels_last=False)
    return Vision(replace(spec, pixels=pixels, positions=positions), mmproj)


def _spec(
    checkpoint: Checkpoint,
    config: dict[str, Any],
    processor: dict[str, Any],
    tensors: Collection[str],
    max_tokens: int,
) -> VisionSpec:
    fields, settings = Fields(config, checkpoint.name), Fields(processor, checkpoint.name)
    if (read := FAMILIES.get(wrapper_type(fields) or "")) is None:
        raise DraftmeshError(f"only the encoders of {', '.join(FAMILIES)} are supported")
    if not processor:
        raise DraftmeshError("it has no preprocessor_config.json; copy that of its base model")
    return read(Source(fields, settings, tensors, checkpoint.config.hidden_size, max_tokens))
