"""Runs rendered pods as local processes, standing in for a node and the cluster's DNS.

A pod's network is a loopback address of its own, a volume is a folder, and a Service's name
becomes the addresses of the pods that it selects. All else is run as it was rendered.
"""

import copy
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from support.kubernetes import answers, fetch, selects
from support.meshes import eventually


def command_line(container, variables):
    """With $(NAME) and $$ replaced, as Kubernetes does."""

    def expand(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    words = container["command"] + container.get("args", [])
    return [re.sub(r"\$\$|\$\(([^)]*)\)", expand, word) for word in words]


def group_variables(leader, index):
    """What LeaderWorkerSet's webhook adds to each container."""
    return {"LWS_LEADER_ADDRESS": leader, "LWS_WORKER_INDEX": str(index)}


def group_pods(item):
    """The templates of a LeaderWorkerSet's first group, with the label that its controller adds."""
    group = item["spec"]["leaderWorkerTemplate"]
    for index in range(group["size"]):
        template = copy.deepcopy(group["workerTemplate" if index else "leaderTemplate"])
        template["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/worker-index"] = str(index)
        yield template


class Pod:
    def __init__(self, template, address, folder):
        self.template, self.address, self.folder = template, address, folder
        self.containers = {each["name"]: each for each in template["spec"]["containers"]}
        self.ports = {
            port["name"]: port["containerPort"]
            for container in self.containers.values()
            for port in container.get("ports", [])
        }
        self.processes, self.variables = {}, {}

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def passes(self, probe):
        for name, process in self.processes.items():
            assert process.poll() is None, self.log(name)
            get = self.containers[name][probe]["httpGet"]
            if not answers(f"http://{self.address}:{self.ports[get['port']]}{get['path']}"):
                return False
        return True


class Node:
    """`sources` has a folder for each Secret and claim, with a file for each of a Secret's keys."""

    def __init__(self, objects, folder, sources):
        self._objects, self._sources = objects, sources
        templates = {
            f"{name}-{number}": item["spec"]["template"]
            for name, item in objects["Deployment"].items()
            for number in range(item["spec"].get("replicas", 1))
        }
        grouped = {
            f"{name}-{index}": (template, f"{name}-0", index)
            for name, item in objects.get("LeaderWorkerSet", {}).items()
            for index, template in enumerate(group_pods(item))
        }
        templates |= {name: template for name, (template, _, _) in grouped.items()}
        templates["test"] = objects["Pod"]["test"]
        network = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"
        self.pods = {
            name: Pod(template, f"{network}.{number}", folder / name)
            for number, (name, template) in enumerate(templates.items(), 1)
        }
        for name, (_, leader, index) in grouped.items():
            self.pods[name].variables = group_variables(self.pods[leader].address, index)
        self._test = self.pods.pop("test")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pod in (*self.pods.values(), self._test):
            for process in pod.processes.values():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def start(self):
        for pod in self.pods.values():
            self._start(pod)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            eventually(lambda probe=probe: all(p.passes(probe) for p in self.pods.values()), 120)
        # A gateway is ready with a verifier alone, if the other roles are slow to come.
        gateway = self.pods["gateway-0"]
        metrics = f"http://{gateway.address}:{gateway.ports['gateway-admin']}/metrics"
        eventually(lambda: not re.search(r"ready_replicas{.*} 0", fetch(metrics)), 120)

    def helm_test(self):
        self._start(self._test)
        [(name, process)] = self._test.processes.items()
        assert process.wait(120) == 0, self._test.log(name)
        return self._test.log(name)

    def endpoints(self, name, port):
        """Where a Service's port leads. A headless Service maps no ports."""
        spec = self._objects["Service"][name]["spec"]
        [target] = [each["targetPort"] for each in spec["ports"] if each["port"] == int(port)]
        return [
            f"{pod.address}:{port if spec.get('clusterIP') == 'None' else pod.ports[target]}"
            for pod in self.pods.values()
            if selects(spec["selector"], pod.template)
        ]

    def _start(self, pod):
        pod.folder.mkdir()
        volumes = {
            volume["name"]: self._mount(volume, pod.folder / volume["name"])
            for volume in pod.template["spec"].get("volumes", [])
        }
        for name, container in pod.containers.items():
            mounts = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", [])}
            variables = pod.variables | {
                entry["name"]: self._variable(entry, pod, mounts)
                for entry in container.get("env", [])
            }
            command = [
                word
                for rendered in command_line(container, variables)
                for word in self._resolve(_localize(rendered, pod, mounts))
            ]
            assert not re.search(r"0\.0\.0\.0|::", " ".join(command)), "it would leave loopback"
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            with (pod.folder / f"{name}.log").open("w") as log:
                pod.processes[name] = subprocess.Popen(
                    command,
                    env={"PATH": path} | variables,
                    cwd=pod.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def _mount(self, volume, folder):
        if claim := volume.get("persistentVolumeClaim"):
            return self._sources / claim["claimName"]
        folder.mkdir()
        if secret := volume.get("secret"):
            source = self._sources / secret["secretName"]
            whole = [{"key": file.name, "path": file.name} for file in source.iterdir()]
            for item in secret.get("items", whole):
                shutil.copy(source / item["key"], folder / item["path"])
        return folder

    def _variable(self, entry, pod, mounts):
        match entry.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return pod.address
            case {"secretKeyRef": {"name": name, "key": key}}:
                return (self._sources / name / key).read_text()
        return _localize(entry["value"], pod, mounts)

    def _resolve(self, word):
        if word.startswith("{"):  # one of a gateway's models
            entry = json.loads(word)
            for flag in [flag for flag in entry if flag.endswith("-address")]:
                resolved = self._resolve(f"--{flag}={entry[flag]}")
                entry[flag] = [each.partition("=")[2] for each in resolved]
            return [json.dumps(entry)]
        if match := re.fullmatch(r"(--[\w-]+=(?:dns:)?)mesh-([\w-]+):(\d+)", word):
            return [match[1] + endpoint for endpoint in self.endpoints(match[2], match[3])]
        return [word]


def _localize(word, pod, mounts):
    if word.startswith("{"):
        entry = json.loads(word)
        return json.dumps(entry | {"model": _localize(entry["model"], pod, mounts)})
    flag, value = re.fullmatch(r"(--[\w-]+=(?:model:)?)?(.*)", word, re.S).groups("")
    if value.startswith("/"):
        [mount] = [path for path in mounts if Path(value).is_relative_to(path)]
        return f"{flag}{mounts[mount]}{value.removeprefix(mount)}"
    return flag + re.sub(r"^(0\.0\.0\.0|127\.0\.0\.1)\b", pod.address, value)
