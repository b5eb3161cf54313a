"""Finds what `model.gguf` or `NAME:Q4_K_M` stands for: on disk, in Ollama or on the Hub."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113 - pathlib raises for an unknown user or a closed folder
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.download import list_files
from draftmesh.model.checkpoint.files import GGUF_COMPANIONS, hub_errors, is_gguf_companion
from draftmesh.model.checkpoint.gguf.ollama import find_blob
from draftmesh.model.checkpoint.remote import Remote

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
        path = find_blob(model) or _by_tag(tagged[1], tagged[2], revision)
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


def preview(model: str, revision: str | None) -> dict[Path, tuple[Remote, int]]:
    """If a file has yet to be downloaded: where each part will be, where it is, and its size."""
    if not (name := hub_name(model)):
        return {}
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    tag = model.rpartition(":")[2]
    with hub_errors(name, revision, f"{tag} file"), disable_progress_bars():
        try:
            listed = _snapshot(name, tag, revision, dry_run=True)
        except errors.DryRunError:  # `locate` turns to the cache, or says why it cannot
            return {}
    files = {Path(each.local_path): each for each in listed}
    paths = _parts(_only(name, tag, files))
    if all(map(os.path.isfile, paths)) or not files.keys() >= set(paths):
        return {}
    return {
        path: (Remote(name, files[path].commit_hash, files[path].filename), files[path].file_size)
        for path in paths
    }


def head_in(model: str, revision: str | None, prefix: str) -> str:
    """Where `NAME:TYPE` has heads beside a model, it means the one whose name has that prefix."""
    tagged = _TAGGED.fullmatch(model)
    if not tagged or os.path.exists(os.path.expanduser(model)):
        return model
    name, tag = tagged.groups()
    firsts = {_parts(Path(each))[0] for each in _file_names(name, revision)}
    heads = {each.name for each in firsts if fnmatchcase(each.name, f"{prefix}-*.gguf")}
    found = [each for each in heads if any(fnmatchcase(each, p) for p in _patterns(tag))]
    if heads and len(found) != 1:
        names = " or ".join(sorted(found or heads))
        raise DraftmeshError(
            f"{name} has {'several' if found else 'no'} {prefix} heads of type {tag}; "
            f"after the colon, give {names}"
        )
    return f"{name}:" + _PART.sub(r"\1\3", found[0]) if heads else model


def _file_names(name: str, revision: str | None) -> list[str]:
    """If the Hub cannot say, those in its cache. `locate` explains a name that is wrong."""
    folder = Path(os.path.expanduser(name))
    if _on_hub(name):
        from huggingface_hub import snapshot_download

        with suppress(Exception):
            return [*list_files(name, revision)]
        try:
            folder = Path(  # with no patterns, it would want every file to be there
                snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
            )
        except Exception:
            return []
    return [path.name for path in folder.rglob("*.gguf")]


def _names_companion(tag: str) -> bool:
    return is_gguf_companion(f"{tag.removesuffix('.gguf')}.gguf")


def hub_name(model: str) -> str | None:
    """The repository, if the model is given as one with a tag."""
    tagged = _TAGGED.fullmatch(model)
    if tagged and not os.path.exists(os.path.expanduser(model)) and _on_hub(tagged[1]):
        return None if find_blob(model) else tagged[1]
    return None


def _on_hub(name: str) -> bool:
    return not (os.path.isdir(os.path.expanduser(name)) or name.startswith((".", "/", "~")))


def _any_case(text: str) -> str:
    return "".join(f"[{char.lower()}{char.upper()}]" for char in text)


def _patterns(tag: str) -> list[str]:
    """The tag is the end of a file's name, in any case."""
    ending = _any_case(re.sub(r"\.gguf$", "", tag, flags=re.IGNORECASE))
    return [
        f"{start}{ending}{part}.{_any_case('gguf')}"
        for start in ("", "*[-._/]")
        for part in ("", "-?????-of-?????")
    ]


def _snapshot(name: str, tag: str, revision: str | None, dry_run: bool = False) -> Any:
    from huggingface_hub import snapshot_download

    ignored = [] if _names_companion(tag) else GGUF_COMPANIONS
    wanted = {"allow_patterns": _patterns(tag), "ignore_patterns": ignored}
    return snapshot_download(name, revision=revision, dry_run=dry_run, **wanted)  # type: ignore[call-overload]


def _by_tag(name: str, tag: str, revision: str | None) -> Path:
    folder = Path(os.path.expanduser(name)).absolute()
    if _on_hub(name):
        with hub_errors(name, revision, f"{tag} file"):
            folder = Path(_snapshot(name, tag, revision))
    elif not os.path.isdir(folder):
        raise DraftmeshError(f"there is no folder {name}; check the path")
    matching = (
        path
        for path in folder.rglob(f"*.{_any_case('gguf')}")
        if any(fnmatchcase(str(path.relative_to(folder)), each) for each in _patterns(tag))
    )
    return _only(name, tag, matching)


def _only(name: str, tag: str, paths: Iterable[Path]) -> Path:
    """The first part of the one model among them."""
    found = {
        _parts(path)[0]
        for path in paths
        if (_names_companion(tag) or not is_gguf_companion(path.name))
        and not path.name.startswith("._")  # macOS leaves one beside each file on some drives
    }
    if not found:
        raise DraftmeshError(
            f"{name} has no GGUF file of type {tag}; give {name} alone to see those that it has"
        )
    if len(found) > 1:
        names = " or ".join(sorted(path.name for path in found))
        raise DraftmeshError(f"{name} has several {tag} files; after the colon, give {names}")
    return found.pop()
