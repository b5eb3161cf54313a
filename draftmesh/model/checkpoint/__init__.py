"""Hugging Face checkpoints and GGUF files, read without torch."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from draftmesh.config.compute import ModelFlags
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, damaged, split_revision
from draftmesh.model.checkpoint.gguf import GgufFiles, names_gguf
from draftmesh.model.checkpoint.tensors import index_tensors, stored_names
from draftmesh.model.checkpoint.unused import model_names, unaccounted, unused
from draftmesh.model.families import modelopt, parse_config
from draftmesh.model.families.multimodal import text_config
from draftmesh.model.pooling_spec import EncoderConfig
from draftmesh.model.spec import ModelConfig

__all__ = ["AnyCheckpoint", "BaseCheckpoint", "Checkpoint", "files_for", "open_files"]

Config = TypeVar("Config", bound=ModelConfig | EncoderConfig, covariant=True)
_SMALL_FILES = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def with_storage(config: dict[str, Any], files: Files) -> dict[str, Any]:
    """Older ModelOpt checkpoints have their `quantization_config` in a file of its own."""
    if config.get("quantization_config"):
        return config
    settings = files.json(modelopt.CONFIG).get("quantization")
    return config | {"quantization_config": settings} if settings else config


def open_files(model: str, revision: str | None) -> Files:
    model, revision = split_revision(model, revision)
    return (GgufFiles if names_gguf(model) else Files)(model, revision)


def files_for(options: ModelFlags, files: Files | None = None) -> Files:
    """The files of the model that the flags name, with its --hf-overrides."""
    files = files or open_files(options.model, options.revision)
    files.overrides = options.hf_overrides
    return files


class BaseCheckpoint(ABC, Generic[Config]):
    """Opening one reads its config. Its other files are downloaded when they are first needed."""

    def __init__(self, model: str, revision: str | None = None, files: Files | None = None) -> None:
        self.name = model
        self.files = files or open_files(model, revision)
        self.text_config = text_config(self.files.json("config.json"), self.files.model)
        self.text_config = with_storage(self.text_config, self.files)
        self.config: Config = self._parse()

    @abstractmethod
    def _parse(self) -> Config: ...

    @abstractmethod
    def _used_tensors(self) -> set[str]: ...

    @property
    def location(self) -> Path:
        return self.files.location

    def download(self) -> None:
        """Fetches every file that a service reads, so that `location` serves without the Hub."""
        for name in _SMALL_FILES:
            self.files.find(name)
        self.require_known_tensors()
        if isinstance(self.files, GgufFiles):
            self.files.download()
        else:
            index_tensors(self.files)

    @cached_property
    def tensor_names(self) -> Collection[str]:
        """From headers or an index alone."""
        files = self.files
        return files.sources if isinstance(files, GgufFiles) else stored_names(files)

    @cached_property
    def end_tokens(self) -> set[int]:
        """Those that its configs name. The tokenizer may name another."""
        ends = set()
        for name, config in (
            ("config.json", self.text_config),
            ("generation_config.json", self.files.json("generation_config.json")),
        ):
            named = config.get("eos_token_id")
            for token in named if isinstance(named, list) else [named]:
                if not isinstance(token, int | None):
                    raise damaged(self.files.path_of(name), f"eos_token_id is {named!r}")
                ends.add(token)
        return {token for token in ends if token is not None}

    def has_tensor(self, name: str) -> bool:
        return name in self.tensor_names

    def require_known_tensors(self) -> None:
        """Downloads no weights. So biases pass, since one of zeros would be harmless."""
        names, storage = self.tensor_names, self.config.storage
        used = self._used_tensors()
        others = unused(names, used, storage.method if storage else "")
        if name := min((each for each in others if not each.endswith(".bias")), default=None):
            raise unaccounted(self.name, name)

    def require_context(self, max_model_len: int | None) -> None:
        if max_model_len and max_model_len > self.config.max_length:
            raise DraftmeshError(
                f"{self.name} has a context of {self.config.max_length} tokens; "
                "set --max-model-len no higher"
            )


class Checkpoint(BaseCheckpoint[ModelConfig]):
    """Of a model that generates."""

    @classmethod
    def from_flags(cls, options: ModelFlags) -> "Checkpoint":
        return cls(options.model, files=files_for(options))

    def _parse(self) -> ModelConfig:
        return parse_config(self.text_config, self.files.model, self.files.stored_keys)

    def _used_tensors(self) -> set[str]:
        return model_names(self.config, self.tensor_names)


AnyCheckpoint = BaseCheckpoint[ModelConfig | EncoderConfig]
