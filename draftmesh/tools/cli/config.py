"""Flags that are given as a mapping: by a YAML file, or by the keywords of `draftmesh.serve`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import read_text


def as_flags(values: Mapping[Any, object]) -> list[str]:
    """A list repeats its flag."""
    flags = []
    for key, value in values.items():
        name = str(key).replace("_", "-")
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, bool):
                flags.append(f"--{name}" if item else f"--no-{name}")
            elif isinstance(item, Mapping):
                flags.append(f"--{name}={json.dumps(item, default=str)}")
            elif item is not None:
                flags.append(f"--{name}={item}")
    return flags


def read_config(path: str) -> dict[Any, object]:
    try:
        values = yaml.safe_load(read_text(Path(path)))
    except yaml.YAMLError as error:  # its text quotes the file, which may hold a key
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        raise DraftmeshError(f"{path}{where} is not YAML; mend it") from None
    if not isinstance(values, dict | None) or "config" in (values or {}):
        raise DraftmeshError(
            f"{path} must have a flag on each line, as in `max-num-seqs: 8`, and no other config"
        )
    return values or {}
