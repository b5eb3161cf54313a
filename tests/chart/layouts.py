"""Rendered releases, and the services in their pods."""

import functools

from chart.pods import command_line, group_variables
from draftmesh.tools.cli.main import parse
from support.kubernetes import EXAMPLES, render

MODEL = {"name": "some/model"}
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


def commands(container, address="10.0.0.1"):
    """The options of each service in it, as the command line reads them."""
    words = command_line(container, {"POD_IP": address} | group_variables("leader", 1))
    words = words[len(container["command"]) :] if "args" in container else [*words, ";"]
    found = {}
    while words:
        end = words.index(";")
        assert words[0] == "draftmesh"
        found |= [parse(words[1:end])]
        words = words[end + 1 :]
    return found


def own_containers(pod):
    """Without the sidecars."""
    return [each for each in pod["spec"]["containers"] if "startupProbe" in each]


def services(pod):
    return {name: its for each in own_containers(pod) for name, its in commands(each).items()}
