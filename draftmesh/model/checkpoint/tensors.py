"""Finds a checkpoint's tensors and checks their files' headers."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, damaged, refuse_lfs_pointer
from draftmesh.model.checkpoint.remote import Remote
from draftmesh.model.families.multimodal import text_name

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_MOST_HEADER_BYTES = 100_000_000  # the format's limit


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    name: str  # in its file
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


def index_tensors(files: Files) -> dict[str, TensorInfo]:
    """By their names in the text model, if the checkpoint is a multimodal one."""
    infos = (info for path in _weight_files(files) for info in tensors_in(path).values())
    return {files.rename(text_name(info.name)): info for info in infos}


def tensors_in(path: Path) -> dict[str, TensorInfo]:
    tensors = {}
    try:
        with safe_open(path, framework="np") as file:
            for name in file.keys():  # noqa: SIM118 - not a mapping
                view = file.get_slice(name)
                tensors[name] = TensorInfo(path, name, tuple(view.get_shape()), view.get_dtype())
    except (SafetensorError, OSError) as error:
        refuse_lfs_pointer(path)
        raise damaged(path, error) from None
    return tensors


def stored_names(files: Files) -> set[str]:
    """As `index_tensors` has them, but with no weights downloaded."""
    names: Iterable[str] = _remote_names(files) if files.awaits_weights else ()
    if files.on_hub and not names and not (files.folder / _SINGLE).exists():
        shards = files.json(_INDEX).get("weight_map")
        names = shards if isinstance(shards, dict) else ()
    return {files.rename(text_name(name)) for name in names} or set(index_tensors(files))


def has_tensor(files: Files, name: str) -> bool:
    return name in stored_names(files)


def _remote_names(files: Files) -> set[str]:
    """None unless the Hub has the weights in one file, with a sound header."""
    remote = Remote(files.model, files.revision, _SINGLE)
    size = int.from_bytes(remote.read(0, 8), "little")
    try:
        header = json.loads(remote.read(8, size)) if 0 < size <= _MOST_HEADER_BYTES else {}
        return header.keys() - {"__metadata__"}
    except (ValueError, AttributeError):
        return set()


def _weight_files(files: Files) -> list[Path]:
    if single := files.find(_SINGLE):
        return [single]
    shards = files.json(_INDEX).get("weight_map")
    if shards is None:
        raise files.wrong_format(_SINGLE)
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise damaged(files.folder / _INDEX, "weight_map must name files in its own folder")
    paths = []
    for name in sorted(set(shards.values())):
        path = files.find(name)
        if path is None:
            raise DraftmeshError(f"{files.model} lacks its shard {name}; download or copy it again")
        paths.append(path)
    return paths
