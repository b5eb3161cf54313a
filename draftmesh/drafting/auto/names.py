"""What a model is called, and what it was tuned from."""

import os
import re
from contextlib import suppress
from pathlib import Path

import yaml

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.files import split_revision
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.ollama import find_blob

MODEL_CARD = "README.md"
_GGUF_KEYS = ("name", "source.repo_url", "base_model.0.repo_url", "base_model.0.name")
_WORD = re.compile(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+")  # a version's dot stays within its word


def words(name: str) -> str:
    """With a space at each end, so that `in` matches whole words."""
    return f" {' '.join(_WORD.findall(name.lower()))} "


def repository_of(target: Checkpoint) -> str:
    """Empty unless the model was named by its repository on the Hub."""
    name = split_revision(target.name, None)[0]
    forms = (target.name, name, repository := name.rpartition(":")[0] or name)
    is_local = any(os.path.exists(os.path.expanduser(each)) for each in forms)  # noqa: PTH110, PTH111
    return "" if is_local or find_blob(name) else repository


def snapshot_of(target: Checkpoint) -> Path | None:
    """The folder of its commit, if it lies in the Hugging Face cache."""
    folders = (target.location, *target.location.parents)
    return next((each for each in folders if each.match("models--*/snapshots/*")), None)


def names_of(target: Checkpoint) -> list[str]:
    """As `words`. Its own come first."""
    location, config = target.location, target.text_config
    names: list[object] = [target.name.rstrip("/").rpartition("/")[2], location.name]
    if snapshot := snapshot_of(target):
        names.append(snapshot.parents[1].name)
    if isinstance(target.files, GgufFiles):
        names += [target.files.header.get(f"general.{key}", None) for key in _GGUF_KEYS]
    names += [config.get("_name_or_path"), *_base_models(target)]
    return [words(name) for name in names if isinstance(name, str)]


def _base_models(target: Checkpoint) -> list[object]:
    """From the model card's front matter, if the card is on disk."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        card = (target.location / MODEL_CARD).read_text("utf-8")
        before, front_matter, _ = re.split(r"(?m)^---\s*$", card, maxsplit=2)
        if not before and isinstance(fields := yaml.safe_load(front_matter), dict):
            base = fields.get("base_model")
            return base if isinstance(base, list) else [base]
    return []
