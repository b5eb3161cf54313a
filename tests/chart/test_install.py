"""A real API server takes each example, its upgrade and its pods."""

import pytest

from support.kubernetes import CHART, EXAMPLES, by_kind, start_api_server
from support.meshes import eventually

OPERATOR = "monitoring.coreos.com"


def stand_in(kind):
    """A definition of one of the Prometheus Operator's kinds, which takes any fields."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{plural}.{OPERATOR}"},
        "spec": {
            "group": OPERATOR,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        for kind in ("PodMonitor", "PrometheusRule"):
            cluster.create(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", stand_in(kind)
            )
        eventually(lambda: cluster.answers(f"/apis/{OPERATOR}/v1/prometheusrules"))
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
        "gateway": {"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}},
        "verifier": {"replicas": 3},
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
    assert {each["image"] for pod in pods for each in pod["containers"]} == {"draftmesh:next"}

    cluster.helm("uninstall", *release)
    assert not deployments()
