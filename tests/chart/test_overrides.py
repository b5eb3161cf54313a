import json

import pytest

from chart.layouts import MODEL, pods, services
from support.kubernetes import HelmError, render

OURS, THEIRS = {"rope_theta": 1000000, "note": "$(POD_IP)"}, {"sliding_window": 4}


@pytest.mark.parametrize(
    "models", [[], [{"id": "b", "name": "other/model", "hfOverrides": THEIRS}]]
)
def test_a_models_overrides_reach_all_its_services_and_no_others(models):
    objects = render(
        model=MODEL | {"hfOverrides": OURS},
        models=models,
        gateway={"flags": {"override-generation-config": {"top_k": 5}}},
        prefill={"enabled": True},
        drafter={"ngram": True},
    )
    found = {name: services(pod) for name, pod in pods(objects).items()}
    gateway = found.pop("gateway")["gateway"]
    assert [json.loads(each.hf_overrides) for each in gateway.models] == [
        OURS,
        *[THEIRS] * len(models),
    ]
    assert {each.override_generation_config for each in gateway.models} == {'{"top_k": 5}'}
    assert len(found) == 3 * len(gateway.models)
    for name, its in found.items():
        worker = its.get("verifier") or its["drafter"]
        assert json.loads(worker.hf_overrides) == (THEIRS if name.startswith("b-") else OURS)


def test_one_service_cannot_have_its_own():
    with pytest.raises(HelmError, match="hf-overrides"):
        render(model=MODEL, verifier={"flags": {"hf-overrides": "{}"}})
