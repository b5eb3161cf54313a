"""A config.json that has no weights with it. It can be inspected, but not served."""

# ruff: noqa: PTH112, PTH113 - pathlib raises for a closed folder
import os
from pathlib import Path

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.files import Files


def bare_config_path(model: str) -> Path | None:
    """A JSON file, or the config of a folder that has only JSON files."""
    path = Path(model)
    if os.path.isdir(path) and all(each.suffix == ".json" for each in path.glob("[!.]*")):
        path /= Files.config_name
    return path if path.suffix.lower() == ".json" and os.path.isfile(path) else None


class ConfigFiles(Files):
    def __init__(self, model: str, path: Path) -> None:
        self.model, self.folder, self._path, self.on_hub = model, path.parent, path, False

    def path_of(self, name: str) -> Path:
        return self._path if name == self.config_name else super().path_of(name)

    def find(self, name: str) -> Path | None:
        """The files beside a config of another name may be other models'."""
        if self._path.name == self.config_name:
            return super().find(name)
        return self._path if name == self.config_name else None


class BareConfig(Checkpoint):
    def __init__(self, files: ConfigFiles) -> None:
        super().__init__(files.model, files=files)
        self.tensor_names = ()

    def has_tensor(self, name: str) -> bool:
        """It is taken to have what its config claims."""
        return True
