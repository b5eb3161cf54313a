"""Finds the `mmproj` file that was published with a GGUF model."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.download import download_file
from draftmesh.model.checkpoint.files import hub_errors, is_gguf_companion
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.locate import hub_name

log = logging.getLogger(__name__)

_PREFERRED = ("q8_0", "bf16", "f16", "f32")  # the fastest first
_UNNAMED = re.compile(r"mmproj([-_.](model|b?f\d+|q8_0|[\d.]+b))*\.gguf")
_TYPE = re.compile(r"(ud[-_.])?(b?f|fp|i?q|mxfp)\d+(_[a-z\d]+)*(-\d{5}-of-\d{5})?\.gguf$")


def locate_mmproj(files: GgufFiles) -> Path | None:
    """On the Hub, it is downloaded. If that fails, one that is in the cache will do."""
    if name := hub_name(files.model):
        from huggingface_hub import list_repo_files

        try:
            with hub_errors(name, files.revision, "mmproj file"):
                chosen = choose_mmproj(
                    files.location.name, list_repo_files(name, revision=files.revision)
                )
                if not chosen:
                    return None
                return download_file(name, chosen, files.revision)
        except DraftmeshError as error:
            log.info("looking for an mmproj file in the cache: %s", error)
    folder = files.location.parent
    chosen = choose_mmproj(
        files.location.name, [path.name for path in folder.glob("*.[gG][gG][uU][fF]")]
    )
    return folder / chosen if chosen else None


def choose_mmproj(model: str, names: Collection[str]) -> str | None:
    """One that is named for the model. One with no name counts if it lies with no other model."""
    names = [n for n in names if n.lower().endswith(".gguf") and not Path(n).name.startswith("._")]
    models = {_stem(name) for name in names if not is_gguf_companion(name)}
    found = [name for name in names if "mmproj" in name and _stem(name) == _stem(model)]
    if not found and models <= {_stem(model)}:
        found = [name for name in names if _UNNAMED.fullmatch(Path(name).name.lower())]
    return min(
        found,
        key=lambda name: (*(kind not in name.lower() for kind in _PREFERRED), name),
        default=None,
    )


def _stem(name: str) -> str:
    """A file's name without its type of weights, its punctuation and `mmproj`."""
    return re.sub(r"[-_. ]", "", _TYPE.sub("", Path(name).name.lower())).replace("mmproj", "")
