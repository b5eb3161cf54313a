"""Candidates on the Hugging Face Hub: what its cache has, and how the rest is fetched."""

import shlex
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from draftmesh.drafting.auto.candidates import Candidate
from draftmesh.model.checkpoint.dflash import MASK_FILE
from draftmesh.model.checkpoint.download import list_files

_FILES = ("*.json", "*.safetensors", MASK_FILE)


def cached(candidate: Candidate) -> Candidate | None:
    """With its path, if it has come at least in part."""
    if not candidate.repository:
        return candidate
    from huggingface_hub import try_to_load_from_cache  # slow, and most starts do not need it

    file = candidate.file or "config.json"
    found = try_to_load_from_cache(candidate.repository, file, revision=candidate.revision)
    if not isinstance(found, str):
        return None
    return replace(candidate, path=Path(found) if candidate.file else Path(found).parent)


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def needed_files(candidate: Candidate) -> dict[str, int]:
    """With their sizes, smallest first. A repository may hold exports for other engines too."""
    sizes = list_files(candidate.repository, candidate.revision)
    if candidate.file:
        return {candidate.file: sizes[candidate.file]}
    names = (n for n in sizes if "/" not in n and any(fnmatchcase(n, each) for each in _FILES))
    return {name: sizes[name] for name in sorted(names, key=sizes.__getitem__)}


def download(repository: str, file: str, revision: str | None = None) -> None:
    """With no progress bar, since the mesh may be serving by now."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[type-arg]
        def __init__(self, **_: object) -> None:
            super().__init__(disable=True)

    hf_hub_download(repository, file, revision=revision, tqdm_class=Silent)


def download_command(candidate: Candidate) -> str:
    files = [candidate.file] if candidate.file else [f"--include={each}" for each in _FILES]
    return shlex.join(["hf", "download", candidate.repository, *files])
