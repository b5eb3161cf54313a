"""Finds the files that `model.gguf` or `NAME:Q4_K_M` stands for, on disk or on the Hub."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113 - pathlib raises for an unknown user or a closed folder
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import GGUF_COMPANIONS, hub_errors, is_gguf_companion

_TAGGED = re.compile(r"(.+):([\w.-]+)")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def names_gguf(model: str) -> bool:
    path = os.path.expanduser(model)
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with Path(path).open("rb") as file:
            if file.read(4) == b"GGUF":  # Ollama's blobs have no suffix
                return True
    named = model.lower().endswith(".gguf") or bool(_TAGGED.fullmatch(model))
    return named and not os.path.isdir(path)


def locate(model: str, revision: str | None) -> list[Path]:
    """All parts, in order. Links are left as they are, since a part is known by its name."""
    path, tagged = Path(os.path.expanduser(model)).absolute(), _TAGGED.fullmatch(model)
    if tagged and not os.path.exists(path):
        path = _by_tag(tagged[1], tagged[2], revision)
    paths = _parts(path)
    for part in paths:
        if not os.path.isfile(part):
            raise DraftmeshError(
                f"there is no GGUF file {part}; check the path"
                + (", and that every part of a split file is there" if len(paths) > 1 else "")
            )
    return paths


def _parts(path: Path) -> list[Path]:
    if not (split := _PART.fullmatch(path.name)):
        return [path]
    stem, count, suffix = split.groups()
    numbers = range(1, max(int(count), 1) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in numbers]


def _by_tag(name: str, tag: str, revision: str | None) -> Path:
    """The tag is the end of a file's name, in any case."""
    tag = re.sub(r"\.gguf$", "", tag, flags=re.IGNORECASE)
    ending, suffix = (
        "".join(f"[{char.lower()}{char.upper()}]" for char in text) for text in (tag, "gguf")
    )
    patterns = [
        f"{start}{ending}{part}.{suffix}"
        for start in ("", "*[-._/]")
        for part in ("", "-?????-of-?????")
    ]
    folder = Path(os.path.expanduser(name)).absolute()
    if not os.path.isdir(folder):
        if name.startswith((".", "/", "~")):
            raise DraftmeshError(f"there is no folder {name}; check the path")
        from huggingface_hub import snapshot_download

        with hub_errors(name, revision, f"{tag} file"):
            wanted = {"allow_patterns": patterns, "ignore_patterns": GGUF_COMPANIONS}
            folder = Path(snapshot_download(name, revision=revision, **wanted))  # type: ignore[call-overload]
    found = {
        _parts(path)[0]
        for path in folder.rglob(f"*.{suffix}")
        if not is_gguf_companion(path.name)
        and not path.name.startswith("._")  # macOS leaves one beside each file on some drives
        and any(fnmatchcase(str(path.relative_to(folder)), each) for each in patterns)
    }
    if not found:
        raise DraftmeshError(
            f"{name} has no GGUF file of type {tag}; give {name} alone to see those that it has"
        )
    if len(found) > 1:
        names = " or ".join(sorted(path.name for path in found))
        raise DraftmeshError(f"{name} has several {tag} files; after the colon, give {names}")
    return found.pop()
