"""`models`: several behind one gateway."""

import pytest

from chart.layouts import COMMIT, MODEL, pods, services
from support.kubernetes import HelmError, render, selects

SMALL = {
    "id": "small",
    "name": "other/model",
    "adapters": {"sql": "/models/sql"},
    "gateway": {"flags": {"served-model-name": "a$(POD_IP)", "max-logprobs": 1000000}},
    "verifier": {"replicas": 3, "flags": {"max-model-len": None, "exact": False}},
    "prefill": {"enabled": False},
    "drafter": {"ngram": True},
}
SHARED = {
    "gateway": {"flags": {"served-model-name": "chat", "max-logprobs": 5, "strict-fields": True}},
    "verifier": {"flags": {"max-model-len": 512, "max-num-seqs": 7, "exact": True}},
    "prefill": {"enabled": True},
}


@pytest.fixture(scope="module")
def objects():
    return render(model=MODEL, models=[SMALL], **SHARED)


def test_an_entry_changes_the_top_level_values_for_its_own_workers(objects):
    workers = {"verifier", "prefill", "small-verifier", "small-drafter"}
    for kind in ("Deployment", "Service", "NetworkPolicy", "PodDisruptionBudget"):
        assert objects[kind].keys() == {"gateway", *workers}
    assert objects["Deployment"]["small-verifier"]["spec"]["replicas"] == 3
    first, small = (
        services(pods(objects)[at])["verifier"] for at in ("verifier", "small-verifier")
    )
    assert (first.model, first.max_model_len, first.exact) == ("some/model", 512, True)
    assert (small.model, small.max_model_len, small.exact) == ("other/model", None, False)
    assert (small.max_num_seqs, small.revision) == (7, COMMIT)
    assert [len(each.lora_modules) for each in (first, small)] == [0, 1]
    for name, service in objects["Service"].items():
        selector = service["spec"]["selector"]
        assert [at for at, pod in pods(objects).items() if selects(selector, pod)] == [name]


def test_the_gateway_has_each_models_workers_flags_and_commit(objects):
    gateway = services(pods(objects)["gateway"], commit=lambda key: key[0] * 40)["gateway"]
    first, small = gateway.models
    assert (first.served_names, first.max_logprobs, first.revision) == (("chat",), 5, "s" * 40)
    assert (small.served_names, small.max_logprobs) == (("a$(POD_IP)",), 1000000)
    assert (small.revision, gateway.strict_fields) == ("o" * 40, True)
    assert first.prefill_address == ("dns:mesh-prefill:50052",)
    assert small.verifier_address == ("dns:mesh-small-verifier:50052",)
    assert (small.prefill_address, small.drafter_address) == ((), ("dns:mesh-small-drafter:50053",))
    [job] = objects["Job"].values()
    assert "other/model" in job["spec"]["template"]["spec"]["containers"][0]["command"][-1]


def test_adding_a_model_leaves_the_first_ones_workers_running(objects):
    alone = pods(render(model=MODEL, **SHARED))
    assert all(pods(objects)[name] == alone[name] for name in ("verifier", "prefill"))


def test_entries_alone_make_a_mesh():
    made = pods(render(models=[{"id": "a", "name": "/models/a"}, {"id": "b", "name": "b/b"}]))
    assert made.keys() == {"gateway", "a-verifier", "b-verifier"}
    assert [each.model for each in services(made["gateway"])["gateway"].models] == [
        "/models/a",
        "b/b",
    ]


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"models": [SMALL, SMALL]}, "two entries of models have the id small"),
        ({"models": [SMALL | {"id": "x" * 50}]}, "shorten its id"),
        ({"models": [{"name": "a/b"}]}, "id"),
        ({"models": [SMALL | {"verifier": {"flags": {"typo": 1}}}]}, "verifier.flags has typo"),
        ({"models": [SMALL], **SHARED}, "served-model-name, which is for one model"),
    ],
)
def test_a_mistake_in_an_entry_is_named(values, problem):
    with pytest.raises(HelmError, match=problem):
        render(**values)
