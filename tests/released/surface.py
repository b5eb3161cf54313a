"""Describes the public surface as plain data, in the form of `stored/surface.json`."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import yaml

from draftmesh.tools.cli.main import _COMMANDS

ROOT = Path(__file__).parents[2]
MODULES = ("draftmesh", "draftmesh.client", "draftmesh.errors")
PROTOS = ("common", "drafter", "gateway", "kvcache", "verifier")


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def python():
    """Each exported name; for a function or a method, with its parameters."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name, value in inspect.getmembers(module):
            if name.startswith("_") or inspect.ismodule(value):
                continue
            path = f"{module.__name__}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                for method, function in inspect.getmembers(value, inspect.isfunction):
                    if not re.match("_[^_]", method):
                        found[f"{path}.{method}"] = parameters(function)
    return found


def flags():
    """Each command's flags with their defaults. A flag's variable follows from its name."""
    return {
        name: {
            field.name: None if field.default is dataclasses.MISSING else repr(field.default)
            for field in dataclasses.fields(command.options)
        }
        for name, command in _COMMANDS.items()
    }


def protos():
    found = {}
    for name in PROTOS:
        file = importlib.import_module(f"draftmesh.v1.{name}_pb2").DESCRIPTOR
        for message in file.message_types_by_name.values():
            for field in message.fields:
                named = field.message_type or field.enum_type
                kind = named.full_name if named else field.type
                shape = "repeated" if field.is_repeated else "optional" * field.has_presence
                found[field.full_name] = f"{field.number} {kind} {shape}".strip()
        for enum in file.enum_types_by_name.values():
            found |= {f"{enum.full_name}.{v.name}": str(v.number) for v in enum.values}
        for service in file.services_by_name.values():
            for method in service.methods:
                found[method.full_name] = (
                    f"{'stream ' * method.client_streaming}{method.input_type.name} -> "
                    f"{'stream ' * method.server_streaming}{method.output_type.name}"
                )
    return found


def chart_values():
    def leaves(value, path):
        if isinstance(value, dict) and value:
            for key, child in value.items():
                yield from leaves(child, [*path, key])
        else:
            yield ".".join(path), value

    return dict(leaves(yaml.safe_load((ROOT / "helm" / "values.yaml").read_text()), []))


def make_targets():
    return re.findall(r"^([a-z][a-z-]*):", (ROOT / "Makefile").read_text(), re.M)


def metrics(samples):
    """Each one's labels."""
    found = {}
    for sample in samples:
        found.setdefault(sample.name, set()).update(sample.labels)
    return {name: sorted(found[name]) for name in sorted(found) if not name.startswith("process_")}
