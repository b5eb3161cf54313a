"""A checkpoint whose weights are to take the place of a running model's."""

import os
from dataclasses import fields
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint, open_files
from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.vocabulary import Vocabulary

_MAY_DIFFER = ("stored_as_float32", "storage", "mtp_layer")  # they leave a block's layout alone


class _NewWeights(Files):
    """A trainer may write nothing but weights. The other files are then the running model's."""

    def __init__(self, folder: str, running: Files) -> None:
        self._running = running
        super().__init__(folder, None)
        self.folder = Path(folder).absolute()

    def find(self, name: str) -> Path | None:
        own = super().find(name)
        return own if own or ".safetensors" in name else self._running.find(name)


def open_successor(path: str, running: Checkpoint) -> Checkpoint:
    """Checks all that can be checked without reading the weights."""
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises for a closed folder
        raise DraftmeshError(f"there is no folder {path} on the verifier's host; check the path")
    lends_files = Path(path).is_dir() and not isinstance(running.files, GgufFiles)
    files = _NewWeights(path, running.files) if lends_files else open_files(path, None)
    files.overrides = running.files.overrides
    new = Checkpoint(path, files=files)
    new.end_tokens = running.end_tokens  # only weights are taken
    for name in (each.name for each in fields(new.config) if each.name not in _MAY_DIFFER):
        if getattr(new.config, name) != getattr(running.config, name):
            raise _another_model(path, f"its config differs in {name}")
    tokenizers = {each.files.text("tokenizer.json") for each in (new, running)}
    if len(tokenizers) > 1 and Vocabulary(new).fingerprint() != Vocabulary(running).fingerprint():
        raise _another_model(path, "it has another vocabulary")
    new.download()  # nothing is on the Hub, so this only checks the files
    return new


def _another_model(path: str, difference: str) -> DraftmeshError:
    return DraftmeshError(
        f"{path} is not a version of the model that runs: {difference}; restart to serve it"
    )
