"""The InferencePool, and objects of the user's own."""

import pytest

from support.kubernetes import HelmError, render, selects

MODEL = {"name": "/models/tiny"}
POOL = {"enabled": True, "endpointPickerRef": {"name": "picker"}}
ROUTE = {"enabled": True, "parentRefs": [{"name": "front"}]}
KEY = {"apiKeySecret": {"name": "keys"}}


def test_the_pool_has_the_gateways_and_the_route_leads_to_it():
    gateway = KEY | {"inferencePool": POOL, "httpRoute": ROUTE, "grpcRoute": ROUTE}
    objects = render(model=MODEL, gateway=gateway)
    spec = objects["InferencePool"]["gateway"]["spec"]
    pods = {name: each["spec"]["template"] for name, each in objects["Deployment"].items()}
    chosen = [name for name, pod in pods.items() if selects(spec["selector"]["matchLabels"], pod)]
    [container], [port] = pods["gateway"]["spec"]["containers"], spec["targetPorts"]
    assert chosen == ["gateway"]
    assert {f"--http-port={port['number']}", "--keyless-load-metrics"} <= set(container["command"])
    picker = {"name": "picker", "port": {"number": 9002}, "failureMode": "FailOpen"}
    assert spec["endpointPickerRef"] == picker
    http, grpc = (
        objects[kind]["gateway"]["spec"]["rules"][0] for kind in ("HTTPRoute", "GRPCRoute")
    )
    pool = {"name": "mesh-gateway", "group": "inference.networking.k8s.io", "kind": "InferencePool"}
    assert http["backendRefs"] == [pool]
    assert grpc["backendRefs"] == [{"name": "mesh-gateway", "port": 50051}]


def test_without_a_pool_the_metrics_need_the_key():
    objects = render(model=MODEL, gateway=KEY)
    assert "InferencePool" not in objects and "keyless" not in str(objects)


@pytest.mark.parametrize(
    ("gateway", "message"),
    [
        (KEY | {"inferencePool": {"enabled": True}}, "endpointPickerRef.name"),
        ({"inferencePool": POOL}, "no API key"),
    ],
)
def test_a_pool_needs_a_picker_and_a_key(gateway, message):
    with pytest.raises(HelmError, match=message):
        render(model=MODEL, gateway=gateway)


def test_extra_objects_are_templates():
    mapping = {"kind": "Secret", "metadata": {"name": "{{ .Release.Name }}-a"}}
    text = "kind: Secret\nmetadata: {name: mesh-b, namespace: {{ .Release.Namespace }} }"
    secrets = render(model=MODEL, extraObjects=[mapping, text])["Secret"]
    assert secrets["a"]["metadata"] == {"name": "mesh-a"}
    assert secrets["b"]["metadata"] == {"name": "mesh-b", "namespace": "llm"}
