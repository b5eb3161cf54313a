"""Rendered releases, and the services in their pods."""

import functools
import os
from unittest import mock

from chart.pods import command_line, group_variables
from draftmesh.tools.cli.main import parse
from support.kubernetes import EXAMPLES, render

MODEL = {"name": "some/model"}
COMMIT = "c" * 40
LAYOUTS = {
    **{example: {"example": example} for example in EXAMPLES},
    "defaults": {"model": MODEL},
    "no drafter": {"model": MODEL, "drafter": {"enabled": False, "withVerifier": True}},
    "drafter in the verifier's pod": {"example": "cpu", "drafter": {"withVerifier": True}},
    "drafter on its own GPU": {"example": "cpu", "drafter": {"gpus": 1}},
    "IPv6": {"model": MODEL, "prefill": {"enabled": True}, "ipFamily": "IPv6"},
}


@functools.cache
def rendered(layout):
    return render(**LAYOUTS[layout])


def pods(objects):
    return {name: item["spec"]["template"] for name, item in objects["Deployment"].items()}


def variables(container, commit=lambda key: COMMIT):
    """Those that are given, or that the Job records."""
    found = {}
    for each in container["env"]:
        match each:
            case {"value": value}:
                found[each["name"]] = value
            case {"valueFrom": {"configMapKeyRef": {"key": key}}}:
                found[each["name"]] = commit(key)
    return found


def commands(container, address="10.0.0.1", **pins):
    """The options of each service in it, from its command line and its environment."""
    given = variables(container, **pins)
    words = command_line(container, given | {"POD_IP": address} | group_variables("leader", 1))
    words = words[len(container["command"]) :] if "args" in container else [*words, ";"]
    found = {}
    while words:
        end = words.index(";")
        assert words[0] == "draftmesh"
        with mock.patch.dict(os.environ, given):
            found |= [parse(words[1:end])]
        words = words[end + 1 :]
    return found


def own_containers(pod):
    """Without the sidecars."""
    return [each for each in pod["spec"]["containers"] if "startupProbe" in each]


def services(pod, **pins):
    containers = own_containers(pod)
    return {name: its for each in containers for name, its in commands(each, **pins).items()}
