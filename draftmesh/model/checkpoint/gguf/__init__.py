"""A GGUF file, presented as the Hugging Face checkpoint that it was converted from."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.gguf import bert, config, ollama, tokenizer
from draftmesh.model.checkpoint.gguf.header import Header, unusable
from draftmesh.model.checkpoint.gguf.locate import locate, names_gguf, preview
from draftmesh.model.checkpoint.gguf.names import Source, sources

__all__ = ["GgufFiles", "names_gguf"]


class GgufFiles(Files):
    """Everything comes from the file's own metadata, and nothing from the files beside it."""

    _writers: ClassVar[dict[str, Callable[[Header], dict[str, Any]]]] = {
        "config.json": config.model_config,
        "generation_config.json": tokenizer.generation_config,
        "tokenizer.json": tokenizer.tokenizer,
        "tokenizer_config.json": tokenizer.tokenizer_config,
    }

    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.revision, self._remote = model, revision, preview(model, revision)
        self._paths = list(self._remote) or locate(model, revision)
        self.header = Header(self._paths, self._remote)
        with self._making_sense():
            ollama.translate(self.header)
        self.stored_keys = {ours: self.header.architecture + k for ours, k in config.KEYS.items()}

    @property
    def location(self) -> Path:
        return self._paths[0]

    def download(self) -> None:
        """Until then, only the header of a file on the Hub has been read."""
        for remote, _ in self._remote.values():
            remote.download()
        if self._remote:
            locate(self.model, self.revision)  # notes the revision in the cache, for offline starts
            self._remote.clear()

    @cached_property
    def sources(self) -> dict[str, Source]:
        """By the tensors' Hugging Face names."""
        if self.header.architecture == "bert":
            return bert.sources(self.header)
        return sources(self.header, self.json("config.json"))

    def path_of(self, name: str) -> Path:
        return self.location

    def find(self, name: str) -> Path | None:
        return None

    def text(self, name: str) -> str | None:
        return json.dumps(self.json(name)) if name in self._writers else None

    def _stored_json(self, name: str) -> dict[str, Any]:
        with self._making_sense():
            return self._writers[name](self.header) if name in self._writers else {}

    @contextmanager
    def _making_sense(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise unusable(self.location, f"its metadata makes no sense: {error}") from None
