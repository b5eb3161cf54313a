"""What release 225a3c4 offered is still there. `stored/` was written by it: never edit it."""

import json
import shutil
from functools import reduce
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml

import draftmesh
from draftmesh.tools.cli.main import parse
from released import surface
from support.kubernetes import CHART, by_kind, helm
from support.meshes import start_mesh
from support.models import head_logits, load
from support.scraping import scrape

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "surface.json").read_text())
ANSWERS = json.loads((STORED / "answers.json").read_text())


@pytest.fixture(scope="module")
def mesh():
    flags = [f"--drafter=mtp:{STORED / 'mtp'}", "--drafter=ngram", "--draft-tokens=3"]
    with start_mesh(STORED / "model", *flags, "--served-model-name=tiny") as mesh:
        yield mesh


@pytest.mark.parametrize("name", RELEASED["python"])
def test_an_exported_name_takes_the_calls_that_it_took(name):
    then, now = RELEASED["python"][name] or [], surface.python()[name] or []
    assert [each for each in now if each in then] == then
    positional = [each for each in then if each[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert all(each in then or each[2] or each[1].startswith("VAR") for each in now)


def test_the_error_class_is_exported():
    assert draftmesh.DraftmeshError is draftmesh.errors.DraftmeshError


def test_commands_keep_their_flags_and_defaults():
    now = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert {name: now[command][name] for name in flags} == flags


def test_flags_keep_their_choices():
    for flag, choices in RELEASED["choices"].items():
        for choice in choices:
            options = parse(["serve", "m", f"--{flag.replace('_', '-')}={choice}"])[1]
            assert getattr(options, flag) == choice


def test_proto_fields_keep_their_numbers_and_types():
    now = surface.protos()
    assert {name: now[name] for name in RELEASED["protos"]} == RELEASED["protos"]


def test_make_targets_remain():
    assert set(RELEASED["make"]) <= set(surface.make_targets())


def test_chart_values_keep_their_defaults():
    now = surface.chart_values()
    assert {name: now[name] for name in RELEASED["values"]} == RELEASED["values"]


@pytest.mark.parametrize("name", RELEASED["workloads"])
def test_a_values_file_renders_its_workloads(name):
    values = yaml.safe_load((STORED / "values" / f"{name}.yaml").read_text())
    objects = by_kind(helm("template", "mesh", CHART, values=values))
    assert sorted(objects["Deployment"]) == RELEASED["workloads"][name]


def released_defaults():
    defaults = {}
    for name, value in RELEASED["values"].items():
        *parents, key = name.split(".")
        reduce(lambda level, parent: level.setdefault(parent, {}), parents, defaults)[key] = value
    return defaults


@pytest.mark.parametrize("name", RELEASED["workloads"])
def test_an_upgrade_that_reuses_values_renders_what_an_install_does(name, tmp_path):
    """With --reuse-values, the installed chart's defaults take the place of the new chart's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(released_defaults()))
    values = yaml.safe_load((STORED / "values" / f"{name}.yaml").read_text())
    values["kvcache"] = {"disk": {"enabled": True}}
    upgraded, installed = (helm("template", "mesh", each, values=values) for each in (chart, CHART))
    assert upgraded == installed


def test_such_an_upgrade_gets_every_later_default():
    later = surface.chart_values("files/later-values.yaml")
    assert later | RELEASED["values"] == surface.chart_values()


def test_the_chart_leaves_the_device_to_its_variable():
    env = [{"name": "DRAFTMESH_DEVICE", "value": "cpu"}]
    values = {"model": {"name": "m"}, "verifier": {"gpus": 1}}
    assert "--device=cuda" in helm("template", "mesh", CHART, values=values)
    assert "--device" not in helm("template", "mesh", CHART, values=values | {"env": env})


@pytest.mark.parametrize("path", RELEASED["routes"])
def test_a_route_answers_with_its_fields(mesh, path):
    route = RELEASED["routes"][path]
    body = route["body"] and json.dumps(route["body"]).encode()
    with urlopen(mesh.local.url + path, body, timeout=60) as response:
        assert response.status == 200
        assert not route["fields"] or set(route["fields"]) <= json.load(response).keys()


def test_seeded_answers_are_the_same_and_are_counted_in_the_same_metrics(mesh):
    for case in ANSWERS["answers"]:
        whole = draftmesh.join(mesh.generate(case["prompt"], **case["settings"], logprobs=0))
        assert (list(whole.token_ids), whole.text) == (case["token_ids"], case["text"])
        logprobs = [entry.logprob for entry in whole.logprobs]
        assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)
    now = surface.metrics(scrape(mesh.local.url).samples)
    for name, labels in RELEASED["metrics"].items():
        assert set(labels) <= set(now[name])


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_a_stored_head_makes_the_same_guesses(kind):
    loaded = load(STORED / "model", drafter=f"{kind}:{STORED / kind}")
    best = head_logits(loaded, ANSWERS["head_prompt"], [7, 8]).max(1)
    assert best.indices.tolist() == ANSWERS[kind]["tokens"]
    assert best.values.tolist() == pytest.approx(ANSWERS[kind]["logits"], abs=1e-3)
