"""The values with which a platform fits the chart to itself."""

import re

import pytest

from chart.layouts import COMMIT, MODEL, pods, rendered, services
from chart.pods import group_pods
from draftmesh.runtime.parallelism import Parallelism
from support.kubernetes import render, selects

DIGEST, OTHER_DIGEST = "sha256:" + "a" * 64, "sha256:" + "b" * 64


def test_routes_lead_to_the_gateways_ports():
    objects = rendered("platform")
    ports = {port["name"]: port for port in objects["Service"]["gateway"]["spec"]["ports"]}
    [rule] = objects["Ingress"]["gateway"]["spec"]["rules"]
    [path] = rule["http"]["paths"]
    assert (rule["host"], path["path"]) == ("llm.example.com", "/v1")
    assert path["backend"]["service"] == {"name": "mesh-gateway", "port": {"name": "http"}}
    for kind, name in (("HTTPRoute", "http"), ("GRPCRoute", "grpc")):
        [rule] = objects[kind]["gateway"]["spec"]["rules"]
        assert rule["backendRefs"] == [{"name": "mesh-gateway", "port": ports[name]["port"]}]
        assert rule.get("timeouts") == ({"request": "0s"} if name == "http" else None)


@pytest.mark.parametrize(
    ("layout", "protocols"),
    [("defaults", ["kubernetes.io/h2c", "http"]), ("deepseek-disaggregated", ["https", "https"])],
)
def test_ports_name_their_protocol(layout, protocols):
    ports = rendered(layout)["Service"]["gateway"]["spec"]["ports"]
    assert [port["appProtocol"] for port in ports] == protocols


def test_keda_takes_the_autoscalers_place():
    objects = rendered("platform")
    assert objects["HorizontalPodAutoscaler"].keys() == {"gateway"}
    behavior = objects["HorizontalPodAutoscaler"]["gateway"]["spec"]["behavior"]
    assert behavior == {"scaleDown": {"stabilizationWindowSeconds": 600}}
    spec = objects["ScaledObject"]["verifier"]["spec"]
    assert spec["scaleTargetRef"]["name"] == "mesh-verifier"
    assert (spec["minReplicaCount"], spec["maxReplicaCount"], len(spec["triggers"])) == (1, 8, 1)
    assert "scaleDown" in spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
    assert "replicas" not in objects["Deployment"]["verifier"]["spec"]


def test_common_additions_go_to_every_pod_and_a_roles_to_its_own():
    for role, pod in pods(rendered("platform")).items():
        spec, own = pod["spec"], role == "gateway"
        assert [each["name"] for each in spec["initContainers"]] == ["fetch-model"]
        assert spec["containers"][0]["envFrom"] == [{"configMapRef": {"name": "tracing"}}]
        assert spec["serviceAccountName"] == "mesh-pods"
        for items, name in (
            (spec["containers"], "collector"),
            (spec["volumes"], "chat"),
            (spec["containers"][0]["volumeMounts"], "chat"),
        ):
            assert (name in [each["name"] for each in items]) == own
    assert rendered("platform")["ServiceAccount"]["pods"]["metadata"]["annotations"]


def test_a_roles_own_values_win():
    running = pods(
        render(
            model=MODEL,
            image={"tag": "cuda", "digest": DIGEST},
            env=[{"name": "HF_HOME", "value": "/common"}],
            serviceAccount={"name": "common"},
            gateway={"image": {"tag": "cpu"}, "env": [{"name": "HF_HOME", "value": "/own"}]},
            drafter={
                "enabled": True,
                "image": {"digest": OTHER_DIGEST},
                "podSpec": {"serviceAccountName": "own"},
            },
        )
    )
    seen = {
        role: (
            container["image"],
            [each["value"] for each in container["env"] if each["name"] == "HF_HOME"],
            pod["spec"]["serviceAccountName"],
        )
        for role, pod in running.items()
        for container in pod["spec"]["containers"][:1]
    }
    assert seen == {
        "gateway": ("draftmesh:cpu", ["/own"], "common"),
        "verifier": (f"draftmesh:cuda@{DIGEST}", ["/common"], "common"),
        "drafter": (f"draftmesh:cuda@{OTHER_DIGEST}", ["/common"], "own"),
    }


@pytest.mark.parametrize(
    "own", [{"flags": {"device": "cpu"}}, {"env": [{"name": "DRAFTMESH_DEVICE", "value": "cpu"}]}]
)
def test_a_role_can_name_its_device(own):
    pod = pods(render(model=MODEL, verifier={"gpus": 1} | own))["verifier"]
    assert services(pod)["verifier"].device == "cpu"


def test_a_disk_tier_is_mounted_where_a_pool_is():
    claim = {"persistentVolumeClaim": {"claimName": "blocks"}}
    disk = {"enabled": True, "size": "100Gi", "volume": claim}
    running = pods(render(model=MODEL, kvcache={"disk": disk}, drafter={"ngram": True}))
    options, spec = services(running["verifier"])["kvcache"], running["verifier"]["spec"]
    assert options.kv_disk_bytes == 100 << 30
    mount = {"name": "kv-disk", "mountPath": options.kv_disk_dir}
    assert [each["name"] for each in spec["containers"] if mount in each["volumeMounts"]] == [
        "kvcache"
    ]
    assert {"name": "kv-disk", **claim} in spec["volumes"]
    last_write = options.drain_timeout + options.kv_transfer_timeout
    assert spec["terminationGracePeriodSeconds"] > last_write
    assert "kv-disk" not in str([running["gateway"], running["drafter"]])


def test_adapters_go_to_every_verifier():
    adapters = {"chat": f"org/chat-lora@{COMMIT}", "sql": "/models/sql"}
    running = pods(render(model=MODEL | {"adapters": adapters}, prefill={"enabled": True}))
    for role in ("verifier", "prefill"):
        modules = services(running[role])["verifier"].lora_modules
        assert {each.name: each.path for each in modules} == adapters


def test_every_name_and_label_follows_the_overrides():
    labels = {"team": "a", "app.kubernetes.io/name": "other"}
    objects = render("platform", fullnameOverride="chat", commonLabels=labels)
    assert not re.search(r"\bmesh-", str(objects))
    for item in (item for kind in objects.values() for item in kind.values()):
        assert item["metadata"]["name"].startswith("chat-")
        assert item["metadata"]["labels"]["team"] == "a"
    for role, pod in pods(objects).items():
        assert selects(objects["Service"][role]["spec"]["selector"] | {"team": "a"}, pod)
    gateway = services(pods(objects)["gateway"])["gateway"]
    assert gateway.verifier_address == ("dns:chat-verifier:50052",)


def test_a_head_reaches_prefill_pods_too():
    head = f"dflash:z-lab/Qwen3-4B-DFlash-b16@{COMMIT}"
    objects = render(model=MODEL, verifier={"flags": {"drafter": head}}, prefill={"enabled": True})
    for role in ("verifier", "prefill"):
        assert services(pods(objects)[role])["verifier"].drafter == (head,)


def test_several_hosts_make_a_leader_worker_set():
    objects = render(
        model=MODEL,
        verifier={
            "hosts": 2,
            "gpus": 2,
            "flags": {"data-parallel-attention": True},
            "autoscaling": {"enabled": True},
        },
        drafter={"withVerifier": True, "model": "some/draft"},
    )
    assert objects["Deployment"].keys() == {"gateway"}
    group = objects["LeaderWorkerSet"]["verifier-group"]
    assert "verifier-group" not in objects["Service"]  # its controller makes that one
    target = objects["HorizontalPodAutoscaler"]["verifier"]["spec"]["scaleTargetRef"]
    assert (target["kind"], target["name"]) == (group["kind"], group["metadata"]["name"])
    for rank, pod in enumerate(group_pods(group)):
        running = services(pod)
        assert running["verifier"].parallelism == Parallelism(4, data_parallel=True, nodes=2)
        assert running["verifier"].node_rank == rank
        assert running["verifier"].master_addr == ("leader" if rank else "10.0.0.1")
        pools = {pool.name for pool in running["kvcache"].pool}
        assert pools == {"target", "target1"} | (set() if rank else {"draft"})
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 2
        for role in ("verifier", "drafter"):
            assert selects(objects["Service"][role]["spec"]["selector"], pod) == (rank == 0)
        rules = objects["NetworkPolicy"]["verifier"]["spec"]["ingress"]
        [[peers]] = [rule["from"] for rule in rules if "ports" not in rule]
        assert selects(peers["podSelector"]["matchLabels"], pod)
