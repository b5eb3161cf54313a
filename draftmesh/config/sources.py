"""Fills options from the command line or keywords, a YAML file and the environment."""

import io
import json
import os
import re
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from draftmesh.config import from_vllm, several_models
from draftmesh.config.flags import REQUIRED, Flag, Options, dashed, flags_of
from draftmesh.config.from_vllm import Given
from draftmesh.config.options import ServedFlags
from draftmesh.config.unknown_flags import unrecognized
from draftmesh.config.variables import ENV_PREFIX, variable, variable_name
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import read_text

Served = TypeVar("Served", bound=ServedFlags)
_HAND_OVER = ENV_PREFIX + "FROM_SUPERVISOR"


def read_options(kind: type[Options], values: Mapping[str, object]) -> Options:
    """Each option from `values`, else from the file of --config, else from its variable."""
    flags, values = flags_of(kind), dict(values)
    path = values.pop("config", None) or variable("config")
    _require_secrets(values, flags, "the call")
    given = _from_mapping(values, flags)
    if path:
        given = _from_file(Path(os.path.expanduser(str(path))), flags) | given
    if issubclass(kind, ServedFlags):
        return _with_models(kind, given)
    return _parse(kind, given)


def _with_models(kind: type[Served], given: Given) -> Served:
    """Each model has the flags of its entry, and else those given for all."""
    flags = flags_of(kind)
    entries = [_entry(str(each), flags) for each in given.get("model", ())]
    if len(entries) > 1:
        several_models.require_shareable(n for n in flags if n in given or variable(n))
    first, *further = models = [_parse(kind, given | entry) for entry in entries or [{}]]
    several_models.require_distinct(models)
    return replace(first, further_models=tuple(further))


def _entry(text: str, flags: Mapping[str, Flag]) -> Given:
    """A model's name, or its flags as a JSON object, which is what `_text` makes of a mapping."""
    if not text.startswith("{"):
        return {"model": [text]}
    try:
        entry = _from_mapping(json.loads(text), flags)
    except ValueError:
        raise DraftmeshError("a MODEL that starts with { must be a JSON object of flags") from None
    if len(entry.get("model", ())) != 1:
        raise DraftmeshError("each entry under `models:` needs one `model`, its name or folder")
    several_models.require_own(entry)
    return entry


def _parse(kind: type[Options], given: Given) -> Options:
    flags, parsed = flags_of(kind), {}
    for name, flag in flags.items():
        written = given.get(name) or _from_variable(name, flag)
        if written:
            parsed[name] = flag.parse(written, flag.label if name in given else variable_name(name))
            if name == "model" and "served_model_name" in flags and parsed[name] != written[-1]:
                parsed.setdefault("served_model_name", written[-1])  # clients name it with its ~
        elif flag.default is REQUIRED:
            raise DraftmeshError(f"{flag.label} is required: {flag.help}")
    return kind(**parsed)


def child_environment() -> dict[str, str]:
    others = {name: text for name, text in os.environ.items() if not name.startswith(ENV_PREFIX)}
    return others | {_HAND_OVER: "1"}


def hand_over(options: object) -> bytes:
    """The first line of a child's standard input, which has its options.

    Arguments would show secrets to other users, and a variable holds 128 KiB at most.
    """
    return msgspec.json.encode(options, enc_hook=str) + b"\n"


def awaits_hand_over() -> bool:
    return _HAND_OVER in os.environ


def handed_over(kind: type[Options]) -> Options | None:
    if not os.environ.pop(_HAND_OVER, None):
        return None
    line = io.FileIO(sys.stdin.fileno(), closefd=False).readline()  # leaves what follows unread
    if not line.endswith(b"\n"):  # the supervisor has died
        sys.exit()
    return msgspec.json.decode(line, type=kind)


def _from_variable(name: str, flag: Flag) -> Sequence[str]:
    text = variable(name)
    if text is None or not (text or flag.secret):  # an empty secret goes on, to be refused
        return []
    return [each.strip() for each in text.split(",")] if flag.repeatable else [text]


def _from_mapping(values: Mapping[Any, object], flags: Mapping[str, Flag]) -> Given:
    """A list repeats its flag, and None leaves it unset."""
    given: Given = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name.startswith("no_") and value is True:
            name, value = name.removeprefix("no_"), False
        if name == "models" and "served_model_name" in flags:
            if values.get("model") is not None:
                raise DraftmeshError("both `model` and `models` are set; list all under `models`")
            name = "model"
        if present := [_text(item) for item in _items(value) if item is not None]:
            given[name] = present
    given = from_vllm.translate(given, flags)
    for name in [name for name in given if name not in flags]:
        value = given[name][0]
        word = dashed(f"no_{name}") if value is False else f"{dashed(name)}={value}"
        raise DraftmeshError(f"{unrecognized([word], flags)}; see --help")
    return given


def _require_secrets(
    values: Mapping[Any, object], flags: Mapping[str, Flag], source: object
) -> None:
    """An empty one must not count as unset, which would let anyone in."""
    for key, value in values.items():
        flag = flags.get(str(key).replace("-", "_"))
        is_text = value and all(isinstance(item, str | int) for item in _items(value))
        if flag and flag.secret and not is_text:
            raise DraftmeshError(
                f"{source} has an empty {key}, or one that is not text; "
                "put each key in quotes, or leave the setting out"
            )


def _items(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _text(item: object) -> str | bool:
    if isinstance(item, Mapping):
        return json.dumps(item, default=str)
    return item if isinstance(item, bool) else str(item)


class _Loader(yaml.SafeLoader):
    """Numbers stay text. YAML would read the key 0123 as 83, and 1.10 as 1.1."""

    json_flags: Container[str] = ()  # within their values, numbers are numbers

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for index, (key, value) in enumerate(node.value):
            if (name := str(key.value).replace("_", "-")) in seen:
                raise DraftmeshError(
                    f"{self.name}, line {key.start_mark.line + 1}, sets {name} again; "
                    "keep one, with a list for several values"
                )
            seen.add(name)
            if f"--{name}" in self.json_flags and isinstance(value, yaml.MappingNode):
                text = _text(yaml.SafeLoader("").construct_document(value))
                node.value[index] = key, yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, text)
        return super().construct_mapping(node, deep)


for _kind in ("float", "int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
# To YAML 1.1, unlike JSON, 1e6 is no number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), None
)


def _from_file(path: Path, flags: Mapping[str, Flag]) -> Given:
    try:
        loader = _Loader(read_text(path))
        loader.name = str(path)
        loader.json_flags = [each.label for each in flags.values() if each.spelling.title == "JSON"]
        values = loader.get_single_data()
    except yaml.YAMLError as error:  # its text quotes the file, which may hold a key
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        raise DraftmeshError(f"{path}{where} is not YAML; mend it") from None
    if not isinstance(values, dict | None) or "config" in (values or {}):
        raise DraftmeshError(
            f"{path} must have a flag on each line, as in `max-num-seqs: 8`, and no other config"
        )
    _require_secrets(values or {}, flags, path)
    try:
        return _from_mapping(values or {}, flags)
    except DraftmeshError as error:
        raise DraftmeshError(f"{path}: {error}") from None
