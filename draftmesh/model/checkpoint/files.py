"""A model's files, from a folder or from the Hugging Face Hub."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113 - pathlib raises for an unknown user or a closed folder
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.download import download_file, list_files
from draftmesh.model.checkpoint.overrides import overridden
from draftmesh.runtime.textfile import read_text, unreadable

ADAPTER_CONFIG = "adapter_config.json"
# Vision encoders and draft heads lie beside a GGUF model, and their names end as its name does.
GGUF_COMPANIONS = [
    "*mmproj*",
    *(f"{up}{kind}-*.gguf" for up in ("", "*/") for kind in ("mtp", "eagle3", "dflash", "dspark")),
]


def damaged(path: Path, reason: object) -> DraftmeshError:
    return DraftmeshError(f"{path} is damaged ({reason}); delete it and download or copy it again")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise DraftmeshError(
                f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`"
            )


def split_revision(model: str, revision: str | None) -> tuple[str, str | None]:
    """A name on the Hub may end in @REVISION."""
    pinned = re.fullmatch(r"([^./~].*)@([^@:]+)", model)
    return (pinned[1], pinned[2]) if pinned and not os.path.exists(model) else (model, revision)


def is_gguf_companion(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in GGUF_COMPANIONS)


def _holds_gguf(model: str, names: list[str]) -> DraftmeshError:
    stems = (re.sub(r"-\d+-of-\d+$", "", n[:-5]) for n in names if n.lower().endswith(".gguf"))
    tags = sorted({re.split(r"[-./]", stem)[-1] for stem in stems})
    return DraftmeshError(
        f"{model} holds GGUF files; choose one as {model}:TYPE, where TYPE is {' or '.join(tags)}"
    )


def _is_adapter(model: str) -> DraftmeshError:
    return DraftmeshError(
        f"{model} holds a LoRA adapter, which would not be applied; serve its base with "
        f"--lora-modules NAME={model}, merge it with PEFT's merge_and_unload, or move "
        f"{ADAPTER_CONFIG} away to serve the base alone"
    )


class Files:
    config_name = "config.json"  # the file that must be there
    stored_keys: Mapping[str, str] | None = None  # where config.json's keys are called otherwise
    rename: Callable[[str], str] = str  # gives a stored tensor the name that its model reads
    overrides: str | None = None  # --hf-overrides

    def __init__(self, model: str, revision: str | None) -> None:
        model, self.revision = split_revision(model, revision)
        self.model = model
        path = Path(os.path.expanduser(model))
        self.on_hub = not os.path.isdir(path)
        if os.path.isfile(path):
            raise DraftmeshError(
                f"{model} is a file; give the checkpoint's folder, or a .gguf file"
            )
        if self.on_hub and (model.startswith((".", "/", "~")) or model.count("/") > 1):
            raise DraftmeshError(f"there is no folder {model}; check the path")
        self.folder = path.absolute()
        config = self.find(self.config_name)
        if config is None:
            raise self.wrong_format(self.config_name)
        self.folder = config.parent
        if self.on_hub:
            self.revision = self.folder.name  # the commit, so that all files are of one version
        if self.config_name != ADAPTER_CONFIG and self.find(ADAPTER_CONFIG):
            raise _is_adapter(model)

    @property
    def location(self) -> Path:
        """What opens these files with no Hub, once they are downloaded."""
        return self.folder

    @property
    def awaits_weights(self) -> bool:
        """Whether they are on the Hub, and none of them is here yet."""
        suffixes = (path.suffix for path in self.folder.glob("*"))
        return self.on_hub and not {".safetensors", ".bin"}.intersection(suffixes)

    def path_of(self, name: str) -> Path:
        """The file to blame for what is read under that name."""
        return self.folder / name

    def find(self, name: str) -> Path | None:
        if self.on_hub:
            # The weights come last, so with them here no other file is merely yet to come.
            return _download(self.model, self.revision, name, complete=not self.awaits_weights)
        path = self.folder / name
        try:
            path.open().close()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(path, error) from None
        return path

    def text(self, name: str) -> str | None:
        path = self.find(name)
        return None if path is None else read_text(path)

    def json(self, name: str) -> dict[str, Any]:
        """A missing file reads as an empty object."""
        if name == "config.json" and self.overrides:
            return overridden(self._stored_json(name), json.loads(self.overrides))
        return self._stored_json(name)

    def _stored_json(self, name: str) -> dict[str, Any]:
        text = self.text(name)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise damaged(self.path_of(name), error) from None
        if not isinstance(value, dict):
            raise damaged(self.path_of(name), "not a JSON object")
        return value

    def wrong_format(self, missing: str) -> DraftmeshError:
        """Explains a missing file by what the checkpoint has in its place."""
        names = [name for name in self._names() if not is_gguf_companion(name)]
        suffixes = {Path(name).suffix.lower() for name in names}
        if ADAPTER_CONFIG in names:
            return _is_adapter(self.model)
        if ".gguf" in suffixes:
            return _holds_gguf(self.model, names)
        if suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
            return DraftmeshError(
                f"{self.model} holds only pickled PyTorch weights, which are not safe to load; "
                "convert them to safetensors with transformers' save_pretrained"
            )
        return DraftmeshError(
            f"{self.model} has no {missing}; give a complete Hugging Face checkpoint"
        )

    def _names(self) -> list[str]:
        if not self.on_hub:
            return [path.name for path in self.folder.iterdir()]
        try:
            return [*list_files(self.model, self.revision)]
        except Exception:  # the list only improves an error message
            return []


def _download(model: str, revision: str | None, name: str, complete: bool) -> Path | None:
    # Imported here: it is slow, and services that are given a folder never need it.
    from huggingface_hub import errors

    with hub_errors(model, revision, name):
        try:
            return download_file(model, name, revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:
            response = getattr(error.__cause__ or error, "response", None)
            offline = response is None and isinstance(error, errors.LocalEntryNotFoundError)
            # A mirror says only 404; and offline, a model serves with the files that it has.
            absent = (offline and complete) or getattr(response, "status_code", None) == 404
            if absent and name != "config.json":
                return None
            raise


@contextmanager
def hub_errors(model: str, revision: str | None, wanted: str) -> Iterator[None]:
    """Tells the user what to do about a failed download."""
    from huggingface_hub import errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except errors.GatedRepoError:
        raise DraftmeshError(
            f"{model} is gated; accept its terms at https://huggingface.co/{model}, "
            "then set HF_TOKEN or run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise DraftmeshError(f"{model} has no revision {revision}; check --revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise DraftmeshError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub; "
            "check the name, or set HF_TOKEN if it is private"
        ) from None
    except Exception as error:  # the HTTP library's own errors come through too
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DraftmeshError(
            f"{model} is not a folder, and its {wanted} could not be downloaded ({reason}); "
            "check the name, the network and HF_TOKEN"
        ) from None
