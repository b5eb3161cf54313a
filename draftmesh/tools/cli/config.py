"""Flags that are given as a mapping: by a YAML file, or by the keywords of `draftmesh.serve`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import read_text


def as_flags(values: Mapping[Any, object]) -> list[str]:
    """A list repeats its flag. A model's names after the first are aliases."""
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
                name = "served-model-alias" if name == "served-model-name" else name
    return flags


class _Loader(yaml.SafeLoader):
    """Flags parse their own values. YAML would read the key 0123 as 83, and 1.10 as 1.1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).replace("_", "-")) in seen:
                raise _Repeated(f"line {key.start_mark.line + 1}, sets {name} again")
            seen.add(name)
        return super().construct_mapping(node, deep)


class _Repeated(Exception):
    pass


for _kind in ("float", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_config(path: str) -> dict[Any, object]:
    try:
        values = yaml.load(read_text(Path(path)), _Loader)
    except _Repeated as error:
        raise DraftmeshError(f"{path}, {error}; keep one, with a list for several values") from None
    except yaml.YAMLError as error:  # its text quotes the file, which may hold a key
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        raise DraftmeshError(f"{path}{where} is not YAML; mend it") from None
    if not isinstance(values, dict | None) or "config" in (values or {}):
        raise DraftmeshError(
            f"{path} must have a flag on each line, as in `max-num-seqs: 8`, and no other config"
        )
    for key, value in (values or {}).items():
        if str(key).replace("_", "-") == "api-key" and not value:  # it would let anyone in
            raise DraftmeshError(f"{path} has an empty api-key; give one, or delete that line")
    return values or {}
