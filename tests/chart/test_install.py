"""A real API server takes each example, its upgrade and its pods."""

import pytest

from chart.pods import group_pods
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
        for pod in [test, *(item["spec"]["template"] for item in deployments().values())]:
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
        "drafter": {"withVerifier": example != "one-gpu", "poolSize": "1Gi"},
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
    pods = [item["spec"]["template"]["spec"] for item in after.values()]
    assert {pod["containers"][0]["image"] for pod in pods} == {"draftmesh:next"}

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
