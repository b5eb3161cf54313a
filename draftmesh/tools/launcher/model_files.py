"""Notices that a model's files were replaced while `serve` runs."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from draftmesh.errors import DraftmeshError

# What services read in a folder. Users keep other files there too, such as logs and results.
_READ = (
    "*.safetensors",
    "*.index.json",
    "pytorch_model.bin",
    "mask_embedding.pt",
    "*config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "[0-9]_*/*",  # the modules of sentence-transformers
    "tokenizer.json",
    "tiktoken.model",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return [file for pattern in _READ for file in path.glob(pattern)]
    all_parts = re.sub(r"-\d{5}-of-", "-?????-of-", glob.escape(path.name))  # of a split GGUF file
    return list(path.parent.glob(all_parts))


class ModelFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Each is a checkpoint's folder or a file."""
        self._paths = paths
        self._at_start = set(self._versions())

    def require_unchanged(self) -> None:
        if changed := self._at_start ^ set(self._versions()):
            raise DraftmeshError(
                f"{min(changed)[0]} has changed since the start, and a restarted service would "
                "mix the new files with the old; start again to serve the new ones"
            )

    def _versions(self) -> Iterator[tuple[Path, int, int, int]]:
        for path in self._paths:
            for file in _files(path):
                with suppress(OSError):  # a file that is gone is left out
                    status = file.stat()
                    yield file, status.st_ino, status.st_size, status.st_mtime_ns
