"""Nothing leads to a gateway with no key from outside the cluster, unless the values say so."""

import pytest

from chart.layouts import MODEL, pods, services
from support.kubernetes import HelmError, render

ROUTE = {"enabled": True, "parentRefs": [{"name": "public"}]}
WAYS_IN = {
    "gateway.ingress": {"ingress": {"enabled": True}},
    "gateway.httpRoute": {"httpRoute": ROUTE},
    "gateway.grpcRoute": {"grpcRoute": ROUTE},
    "gateway.service.type=NodePort": {"service": {"type": "NodePort"}},
    "gateway.service.type=LoadBalancer": {"service": {"type": "LoadBalancer"}},
}
ALL_WAYS = {name: value for way in WAYS_IN.values() for name, value in way.items()}
KEY = {"name": "DRAFTMESH_API_KEY"}
SECRET = {"name": "keys", "key": "api-key"}
FROM_SECRET = KEY | {"valueFrom": {"secretKeyRef": SECRET}}


def render_open(gateway=None, **values):
    return render(model=MODEL, gateway=ALL_WAYS | (gateway or {}), **values)


@pytest.mark.parametrize("way", WAYS_IN)
def test_each_way_in_is_refused_with_the_step_to_take(way):
    step = "set gateway.apiKeySecret.name .* or set gateway.allowAnonymous=true"
    with pytest.raises(HelmError, match=f"{way} would open .*{step}"):
        render(model=MODEL, gateway=WAYS_IN[way])


def test_anonymous_access_can_be_asked_for():
    assert render_open({"allowAnonymous": True}).keys() >= {"Ingress", "HTTPRoute", "GRPCRoute"}


@pytest.mark.parametrize(
    "values",
    [
        {"gateway": {"apiKeySecret": SECRET}},
        {"gateway": {"env": [FROM_SECRET]}},
        {"env": [FROM_SECRET]},
    ],
)
def test_a_key_opens_the_way_and_helm_test_has_it(values):
    objects = render_open(**values)
    assert objects["Service"]["gateway"]["spec"]["type"] == "LoadBalancer"
    assert objects["Pod"]["test"]["spec"]["containers"][0]["env"] == [FROM_SECRET]


@pytest.mark.parametrize(
    "values",
    [
        {"gateway": {"apiKeySecret": SECRET, "env": [KEY | {"value": ""}]}},
        {"env": [KEY | {"valueFrom": {"secretKeyRef": SECRET | {"optional": True}}}]},
        {"verifier": {"env": [FROM_SECRET]}},
        {"envFrom": [{"secretRef": {"name": "may-hold-anything"}}]},
    ],
)
def test_a_key_that_the_gateway_may_not_get_does_not_count(values):
    with pytest.raises(HelmError, match="has no API key"):
        render_open(**values)


def test_only_the_gateway_gets_the_admin_key():
    objects = render(model=MODEL, gateway={"adminKeySecret": {"name": "keys"}})
    secret = {"secretKeyRef": {"name": "keys", "key": "admin-key"}}
    [gateway] = objects["Deployment"].pop("gateway")["spec"]["template"]["spec"]["containers"]
    assert {"name": "DRAFTMESH_ADMIN_KEY", "valueFrom": secret} in gateway["env"]
    assert "ADMIN_KEY" not in str(objects)


@pytest.mark.parametrize("secret", ["", "keys"])
def test_verifiers_take_changes_only_with_an_admin_key(secret):
    values = {"prefill": {"enabled": True}, "models": [{"id": "small", "name": "other/model"}]}
    found = pods(render(model=MODEL, gateway={"adminKeySecret": {"name": secret}}, **values))
    for name in ("verifier", "prefill", "small-verifier"):
        assert services(found[name])["verifier"].allow_changes == bool(secret)
