"""Hugging Face checkpoints and GGUF files, read without torch."""

from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, split_revision
from draftmesh.model.checkpoint.gguf import GgufFiles, names_gguf
from draftmesh.model.checkpoint.tensors import has_tensor, index_tensors
from draftmesh.model.families import parse_config
from draftmesh.model.families.multimodal import text_config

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
        model, revision = split_revision(model, revision)
        self.files = GgufFiles(model, revision) if names_gguf(model) else Files(model, revision)
        self.text_config = text_config(self.files.json("config.json"), model)
        self.config = parse_config(self.text_config, model, self.files.stored_keys)

    @property
    def location(self) -> Path:
        return self.files.location

    def download(self) -> None:
        """Fetches every file that a service reads, so that `location` serves without the Hub."""
        for name in _SMALL_FILES:
            self.files.find(name)
        if not isinstance(self.files, GgufFiles):
            index_tensors(self.files)

    def has_tensor(self, name: str) -> bool:
        files = self.files
        return name in files.sources if isinstance(files, GgufFiles) else has_tensor(files, name)

    def require_context(self, max_model_len: int | None) -> None:
        if max_model_len and max_model_len > self.config.max_length:
            raise DraftmeshError(
                f"{self.name} has a context of {self.config.max_length} tokens; "
                "set --max-model-len no higher"
            )
