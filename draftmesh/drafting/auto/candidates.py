"""The drafters that could serve a model, best first. It reads no weights, and needs no network."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from draftmesh.config.drafters import HEAD_KINDS, SIBLING, Drafter, Drafters
from draftmesh.drafting.auto.names import names_of, repository_of, snapshot_of, words
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head

_LEAST_RATIO = 6  # of the weights that the target's pass reads to a sibling's
_MOST_ADDED_TOKENS = 1024  # by which a fine-tune or a larger member pads the vocabulary
_HEAD_FILE = re.compile(rf"({'|'.join(HEAD_KINDS)})-(.+)", re.IGNORECASE)
_FILE_TYPE = re.compile(r"( ud)?( (i?q\d|b?f16|f32|mxfp4)( \w{1,3})*)?( gguf)? $")  # in `words`


@dataclass(frozen=True)
class Candidate:
    method: str
    why: str
    path: Path | None = None
    repository: str = ""  # on the Hub, if it has no path. With neither, it is part of the target
    file: str = ""  # in that repository; by default, all of it
    revision: str | None = None
    weights: float = 0  # a sibling's

    @property
    def drafter(self) -> Drafter:
        """As `--drafter` would name it."""
        on_hub = ":".join(filter(None, (self.repository, PurePosixPath(self.file).name)))
        return Drafter(self.method, str(self.path or on_hub))


def candidates_for(target: Checkpoint, repository_files: Iterable[str] = ()) -> Iterator[Candidate]:
    """`repository_files` are those of the target's repository on the Hub."""
    if find_head(Drafters(), target):
        yield Candidate("mtp", "the model's own layer")
        return
    names, snapshot = names_of(target), snapshot_of(target)
    yield from _beside(target, names)
    for file in repository_files:
        if (named := _HEAD_FILE.fullmatch(PurePosixPath(file).name)) and file.endswith(".gguf"):
            why = "which is in the model's repository"
            where = repository_of(target), file, snapshot.name if snapshot else None
            yield Candidate(_method(named[1], target), why, None, *where)
    yield from _known_heads(names)
    yield from _siblings(target)


@cache
def _pairs() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("pairs.toml").read_text("utf-8"))


def _beside(target: Checkpoint, names: list[str]) -> Iterator[Candidate]:
    """A folder can hold many models, so a head there must bear the target's name, or none."""
    snapshot = snapshot_of(target)
    own = sorted(snapshot.rglob("*")) if snapshot else _entries(target.location)
    found = {}
    for path in own if snapshot else own + _entries(target.location.parent):
        if (named := _HEAD_FILE.fullmatch(path.name)) and _is_model(path):
            model = _FILE_TYPE.sub(" ", words(named[2]), count=1)
            if path in own or any(model in name for name in names):
                found[path] = _method(named[1], target)
    for path in sorted(found, key=_size):  # the narrowest is the fastest
        yield Candidate(found[path], "which lies beside the model", path)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" or os.path.isdir(path)  # noqa: PTH112


def _method(prefix: str, target: Checkpoint) -> str:
    """llama.cpp's converter calls Gemma 4's assistant an MTP head."""
    is_gemma4 = str(target.text_config.get("model_type")).startswith("gemma4")
    return "assistant" if is_gemma4 and prefix.lower() == "mtp" else prefix.lower()


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # it is a file, or may not be listed
        return []


def _size(path: Path) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0  # noqa: PTH110, PTH202


def _known_heads(names: list[str]) -> Iterator[Candidate]:
    heads = _pairs()["heads"]
    for name in names:
        if model := max((each for each in heads if words(each) in name), key=len, default=None):
            for method, _, repository in (spec.partition(":") for spec in heads[model]):
                yield Candidate(method, f"a known head for {model}", repository=repository)
            return


def _siblings(target: Checkpoint) -> Iterator[Candidate]:
    config = target.config
    for repository, small in _pairs()["siblings"].items():
        if (
            target.text_config.get("model_type") in small["model_types"]
            and 0 <= config.vocab_size - small["vocab_size"] <= _MOST_ADDED_TOKENS
            and config.weights_read(1) >= _LEAST_RATIO * small["weights"]
        ):
            why = "a small model of its family"
            yield Candidate(SIBLING, why, repository=repository, weights=small["weights"])
            name = words(repository.rpartition("/")[2])
            beside = (path for path in _entries(target.location.parent) if name in words(path.name))
            for path in sorted(filter(_is_model, beside), key=_size):
                yield Candidate(SIBLING, f"{why}, beside it", path, weights=small["weights"])
