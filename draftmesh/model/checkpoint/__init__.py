"""Hugging Face checkpoints, read without torch."""

from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.tensors import TensorInfo, index_tensors
from draftmesh.model.families import parse_config
from draftmesh.model.spec import ModelConfig

__all__ = ["Checkpoint"]

_SMALL_FILES = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class Checkpoint:
    """Opening one reads its config. Its other files are downloaded when they are first needed."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name = model
        self.files = Files(model, revision)
        self.config: ModelConfig = parse_config(self.files.json("config.json"), model)

    @property
    def folder(self) -> Path:
        return self.files.folder

    def download(self) -> None:
        """Fetches every file that a service reads, so that `folder` serves without the Hub."""
        for name in _SMALL_FILES:
            self.files.find(name)
        self.tensors()

    def tensors(self) -> dict[str, TensorInfo]:
        return index_tensors(self.files)

    def require_context(self, max_model_len: int | None) -> None:
        if max_model_len and max_model_len > self.config.max_length:
            raise DraftmeshError(
                f"{self.name} has a context of {self.config.max_length} tokens; "
                "set --max-model-len no higher"
            )
