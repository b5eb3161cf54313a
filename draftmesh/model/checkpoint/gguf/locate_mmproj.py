"""Finds the `mmproj` file that was published with a GGUF model."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.download import list_files
from draftmesh.model.checkpoint.files import hub_errors, is_gguf_companion
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.locate import hub_name
from draftmesh.model.checkpoint.gguf.mmproj import Mmproj
from draftmesh.model.checkpoint.remote import Remote

log = logging.getLogger(__name__)

_PREFERRED = ("q8_0", "bf16", "f16", "f32")  # the fastest first
_UNNAMED = re.compile(r"mmproj([-_.](model|b?f\d+|q8_0|[\d.]+b))*\.gguf")
_TYPE = re.compile(r"(ud[-_.])?(b?f|fp|i?q|mxfp)\d+(_[a-z\d]+)*(-\d{5}-of-\d{5})?\.gguf$")


def locate_mmproj(files: GgufFiles) -> Mmproj | None:
    """Of one on the Hub, only the header is read. If the Hub cannot say, its cache will do."""
    if name := hub_name(files.model):
        try:
            listed = _on_hub(name, files)
        except DraftmeshError as error:
            log.info("looking for an mmproj file in the cache: %s", error)
        else:
            if not listed:
                return None
            remote = Remote(name, listed.commit_hash, listed.filename), listed.file_size
            path = Path(listed.local_path)
            return Mmproj(path, None if path.is_file() else remote)
    folder = files.location.parent
    names = [path.name for path in folder.glob("*.[gG][gG][uU][fF]")]
    chosen = choose_mmproj(files.location.name, names)
    return Mmproj(folder / chosen) if chosen else None


def _on_hub(name: str, files: GgufFiles) -> Any:
    from huggingface_hub import hf_hub_download

    with hub_errors(name, files.revision, "mmproj file"):
        chosen = choose_mmproj(files.location.name, list_files(name, files.revision))
        return chosen and hf_hub_download(name, chosen, revision=files.revision, dry_run=True)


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
