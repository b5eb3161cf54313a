"""A real API server takes each example, its upgrade and its pods."""

import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from chart.layouts import pods, services
from chart.pods import command_line, group_pods
from support.kubernetes import CHART, EXAMPLES, by_kind, start_api_server
from support.meshes import eventually

CUSTOM_KINDS = {
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "GRPCRoute": "gateway.networking.k8s.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


def stand_in(kind):
    """A definition of an operator's kind, which takes any fields."""
    plural, (group, version) = f"{kind.lower()}s", CUSTOM_KINDS[kind].split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        for kind in CUSTOM_KINDS:
            cluster.create(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", stand_in(kind)
            )
        paths = [f"/apis/{api}/{kind.lower()}s" for kind, api in CUSTOM_KINDS.items()]
        eventually(lambda: all(map(cluster.answers, paths)))
        yield cluster


@pytest.mark.parametrize("example", ["defaults", *EXAMPLES])
def test_it_installs_upgrades_and_uninstalls(cluster, example):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create("/api/v1/namespaces", {"metadata": {"name": example, "labels": restricted}})
    release = ["mesh", f"--namespace={example}"]
    given = f"--values={CHART}/examples/{example}.yaml"
    if example == "defaults":
        given = "--set=model.name=some/model"

    def deployments():
        items = cluster.get(f"/apis/apps/v1/namespaces/{example}/deployments")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def admit_pods():
        [test] = by_kind(cluster.helm("get", "hooks", *release))["Pod"].values()
        jobs = by_kind(cluster.helm("get", "manifest", *release)).get("Job", {})
        controllers = [*deployments().values(), *jobs.values()]
        for pod in [test, *(item["spec"]["template"] for item in controllers)]:
            pod["metadata"]["name"] = "trial"
            cluster.create(f"/api/v1/namespaces/{example}/pods", pod, dry_run=True)

    cluster.helm("install", *release, CHART, given)
    before = deployments()
    admit_pods()

    changes = {
        "image": {"tag": "next", "pullSecrets": ["registry"]},
        "model": {"tokenSecret": {"name": "hub"}},
        "gateway": {
            "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
            "apiKeySecret": {"name": "keys"},
        },
        "verifier": {"replicas": 3, "autoscaling": {"enabled": False}},
        "prefill": {"enabled": True, "autoscaling": {"enabled": True}},
        "drafter": {"enabled": True, "withVerifier": "mesh-drafter" in before, "poolSize": "1Gi"},
        "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
        "env": [{"name": "OTEL_TRACES_SAMPLER", "value": "always_on"}],
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "b"},
    }
    cluster.helm("upgrade", *release, CHART, given, values=changes)
    after = deployments()
    admit_pods()
    assert after["mesh-verifier"]["metadata"]["uid"] == before["mesh-verifier"]["metadata"]["uid"]
    assert after["mesh-verifier"]["spec"]["replicas"] == 3
    assert "mesh-prefill" in after
    assert ("mesh-drafter" in after) != ("mesh-drafter" in before)
    specs = [item["spec"]["template"]["spec"] for item in after.values()]
    assert {pod["containers"][0]["image"] for pod in specs} == {"draftmesh:next"}

    cluster.helm("uninstall", *release)
    assert not deployments()


def test_a_groups_pods_are_admitted(cluster):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create("/api/v1/namespaces", {"metadata": {"name": "hosts", "labels": restricted}})
    values = {"model": {"name": "some/model"}, "verifier": {"hosts": 2, "gpus": 8}}
    values["kvcache"] = {"disk": {"enabled": True}}
    cluster.helm("install", "mesh", "--namespace=hosts", CHART, values=values)
    [group] = cluster.get("/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets")["items"]
    for pod in group_pods(group):
        pod["metadata"]["name"] = "trial"
        cluster.create("/api/v1/namespaces/hosts/pods", pod, dry_run=True)


@pytest.fixture
def hub():
    """A Hub on which every branch of acme's models is at `hub.commit`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.startswith("/api/models/acme/") else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "acme/any", "sha": server.commit}).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pods_keep_one_commit_when_a_branch_moves(cluster, hub, tmp_path):
    cluster.create("/api/v1/namespaces", {"metadata": {"name": "pins"}})
    release, namespace = ["mesh", "--namespace=pins"], "/api/v1/namespaces/pins"
    api = urlsplit(cluster.url)

    def run_job(model, **env):
        """Upgrades, and runs the Job's command with its own account's token."""
        values = {"model": {"name": "acme/model"} | model, "drafter": {"model": "acme/draft@v1"}}
        cluster.helm("upgrade", "--install", *release, CHART, values=values)
        [job] = by_kind(cluster.helm("get", "manifest", *release))["Job"].values()
        spec = job["spec"]["template"]["spec"]
        account = f"{namespace}/serviceaccounts/{spec['serviceAccountName']}"
        token = cluster.create(f"{account}/token", {"spec": {}})["status"]["token"]
        (tmp_path / "token").write_text(token)
        shutil.copy(cluster.authority, tmp_path / "ca.crt")
        _, option, script, _, *arguments = command_line(spec["containers"][0], {})
        env |= {"KUBERNETES_SERVICE_HOST": api.hostname, "KUBERNETES_SERVICE_PORT": str(api.port)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, option, script, tmp_path, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def running():
        recorded = cluster.get(f"{namespace}/configmaps/mesh-pins")["data"]
        objects = by_kind(cluster.helm("get", "manifest", *release))
        return {
            role: services(pod, commit=recorded.__getitem__)[role]
            for role, pod in pods(objects).items()
        }

    assert run_job({}, HF_HUB_OFFLINE="1").returncode == 0
    assert {options.revision for options in running().values()} == {"main"}

    first, second = "a" * 40, "b" * 40
    for commit, adapters in ((first, {}), (second, {"sql": "acme/sql"})):
        hub.commit = commit
        done = run_job({"adapters": adapters})
        assert done.returncode == 0, done.stderr
    now = running()
    assert {options.revision for options in now.values()} == {first}
    assert now["drafter"].drafter[-1] == f"model:acme/draft@{first}"
    assert [each.path for each in now["verifier"].lora_modules] == [f"acme/sql@{second}"]

    failed = run_job({"name": "absent/model"})
    assert failed.returncode == 1 and failed.stderr.startswith("cannot pin absent/model; check")
