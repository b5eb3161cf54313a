"""Every name on the Hub reaches the pods with a commit. test_install.py runs the Job."""

import json

import pytest

from chart.layouts import COMMIT, pods, services
from support.kubernetes import HelmError, render


def wanted(objects):
    """What the Job looks up, by its key in the ConfigMap."""
    [job] = objects["Job"].values()
    pins = json.loads(job["spec"]["template"]["spec"]["containers"][0]["command"][-1])
    return {key: f"{pin['repository']} {pin['revision']}" for key, pin in pins.items()}


def test_each_name_gets_the_commit_of_its_own_branch():
    adapters = ["a$(B)=org/one@refs/pr/1", json.dumps({"name": "two", "path": "org/two"})]
    objects = render(
        model={"name": "org/big-GGUF:Q4_K_M", "revision": "v2", "adapters": {"three": "three"}},
        verifier={"flags": {"drafter": ["suffix", "eagle3:org/head"], "lora-modules": adapters}},
        prefill={"enabled": True},
        drafter={"flags": {"drafter": ["model:org/small-GGUF:Q8_0@v1", "grpc:host:1"]}},
    )
    pins = wanted(objects)
    running = {
        role: services(pod, commit=lambda key: f"<{pins[key]}>")
        for role, pod in pods(objects).items()
    }
    for role, its in running.items():
        options = its["verifier" if role == "prefill" else role]
        assert (options.model, options.revision) == ("org/big-GGUF:Q4_K_M", "<org/big-GGUF v2>")
    assert running["drafter"]["drafter"].drafter[1:] == (
        "model:org/small-GGUF:Q8_0@<org/small-GGUF v1>",
        "grpc:host:1",
    )
    for role in ("verifier", "prefill"):
        options = running[role]["verifier"]
        assert options.drafter == ("suffix", "eagle3:org/head@<org/head main>")
        assert {each.name: each.path for each in options.lora_modules} == {
            "a$(B)": "org/one@<org/one refs/pr/1>",
            "two": "org/two@<org/two main>",
            "three": "three@<three main>",
        }


def test_the_job_may_share_a_node_with_the_gateways_that_wait_for_it():
    def required(rule):
        return {"requiredDuringSchedulingIgnoredDuringExecution": rule}

    gateways = {"matchLabels": {"app.kubernetes.io/component": "gateway"}}
    apart = required([{"labelSelector": gateways, "topologyKey": "kubernetes.io/hostname"}])
    pool = required(
        {"nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "Exists"}]}]}
    )
    affinity = {"nodeAffinity": pool, "podAntiAffinity": apart}
    objects = render(model={"name": "org/big"}, gateway={"podSpec": {"affinity": affinity}})
    [job] = objects["Job"].values()
    assert job["spec"]["template"]["spec"]["affinity"] == {"nodeAffinity": pool}
    assert pods(objects)["gateway"]["spec"]["affinity"] == affinity


def test_paths_and_commits_need_no_job():
    adapters = {"a": "/models/a@b", "b": "models/b", "c": f"org/c@{COMMIT}"}
    objects = render(
        model={"name": "org/big", "revision": COMMIT, "adapters": adapters},
        drafter={"model": "small.GGUF"},
    )
    assert not objects.keys() & {"Job", "ConfigMap", "Role", "RoleBinding", "ServiceAccount"}
    options = services(pods(objects)["verifier"])["verifier"]
    assert options.revision == COMMIT
    assert {each.name: each.path for each in options.lora_modules} == adapters


def test_another_adapter_leaves_the_other_pods_as_they_are():
    before, after = (
        pods(render("cpu", model={"adapters": adapters})) for adapters in ({}, {"a": "org/a"})
    )
    assert [role for role in before if before[role] != after[role]] == ["verifier"]


def test_the_targets_revision_has_one_spelling():
    with pytest.raises(HelmError, match=r"give that as model\.revision"):
        render(model={"name": "org/big@v2"})
