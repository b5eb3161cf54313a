"""What each release offered is still there. The releases wrote `stored/`: never edit it."""

import json
import os
import shutil
from functools import reduce
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml

import draftmesh
from draftmesh.tools.cli import run_batch
from draftmesh.tools.cli.main import parse
from kvcache_svc.tiers.disk import DiskStore
from released import surface
from support.dflash import block_logits
from support.kubernetes import CHART, HelmError, by_kind, helm
from support.meshes import start_mesh
from support.models import head_logits, load
from support.scraping import scrape

STORED = Path(__file__).parent / "stored"
FOLDERS = {"225a3c4": STORED, "5b27dfc": STORED / "5b27dfc"}
SURFACES = {name: json.loads((at / "surface.json").read_text()) for name, at in FOLDERS.items()}
ANSWERS = {name: json.loads((at / "answers.json").read_text()) for name, at in FOLDERS.items()}
# Changed on purpose in 0.2.0: a drafter runs only for values that ask for one.
CHANGED_VALUES = {"drafter.enabled": "auto", "drafter.ngram": "auto"}
CHANGED_WORKLOADS = {"platform": ["gateway", "verifier"]}
# So was this: --exact is on for a CPU and off for a GPU.
CHANGED_FLAGS = {"exact": "None"}

every_release = pytest.mark.parametrize("release", FOLDERS)


def every(part):
    cases = [(release, name) for release in FOLDERS for name in SURFACES[release][part]]
    return pytest.mark.parametrize(("release", "name"), cases)


def disk_tier(folder):
    """The stored blocks, where that release's first service under this user would have them."""
    shutil.copytree(FOLDERS["5b27dfc"] / "disk", folder / f"draftmesh-kv-{os.getuid()}" / "0")
    return folder


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    disk = disk_tier(tmp_path_factory.mktemp("disk") / "verifier").parent
    flags = [f"--drafter=mtp:{STORED / 'mtp'}", "--drafter=ngram", "--draft-tokens=3"]
    flags += ["--served-model-name=tiny", "--kernels=portable", f"--kv-disk-dir={disk}"]
    with start_mesh(STORED / "model", *flags) as mesh:
        yield mesh


def ask_again(mesh, case):
    whole = draftmesh.join(mesh.generate(case["prompt"], **case["settings"], logprobs=0))
    assert (list(whole.token_ids), whole.text) == (case["token_ids"], case["text"])
    logprobs = [entry.logprob for entry in whole.logprobs]
    assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)
    return whole


@every("python")
def test_an_exported_name_takes_the_calls_that_it_took(release, name):
    then, now = SURFACES[release]["python"][name] or [], surface.python()[name] or []
    assert [each for each in now if each in then] == then
    positional = [each for each in then if each[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert all(each in then or each[2] or each[1].startswith("VAR") for each in now)


def test_the_error_class_is_exported():
    assert draftmesh.DraftmeshError is draftmesh.errors.DraftmeshError


@every_release
def test_commands_keep_their_flags_and_defaults(release):
    now = surface.flags()
    for command, flags in SURFACES[release]["flags"].items():
        then = {name: CHANGED_FLAGS.get(name, default) for name, default in flags.items()}
        assert {name: now[command][name] for name in flags} == then


@every_release
def test_flags_keep_their_choices(release):
    for flag, choices in SURFACES[release]["choices"].items():
        for choice in choices:
            options = parse(["serve", "m", f"--{flag.replace('_', '-')}={choice}"])[1]
            assert getattr(options, flag) == choice


def test_a_config_file_gives_the_same_options():
    options = parse(["serve", f"--config={FOLDERS['5b27dfc'] / 'config.yaml'}"])[1]
    then = SURFACES["5b27dfc"]["config"]
    assert json.loads(json.dumps({name: getattr(options, name) for name in then})) == then


@every_release
def test_proto_fields_keep_their_numbers_and_types(release):
    then, now = SURFACES[release]["protos"], surface.protos()
    assert {name: now[name] for name in then} == then


def test_fields_between_the_services_keep_theirs_while_they_remain():
    then, now = SURFACES["5b27dfc"]["inner_protos"], surface.protos()
    assert {name: now.get(name, then[name]) for name in then} == then


@every_release
def test_make_targets_remain(release):
    assert set(SURFACES[release]["make"]) <= set(surface.make_targets())


@every_release
def test_chart_values_keep_their_defaults(release):
    then, now = SURFACES[release]["values"], surface.chart_values()
    assert {name: now[name] for name in then} == then | CHANGED_VALUES


def stored_values(release, name):
    return yaml.safe_load((FOLDERS[release] / "values" / f"{name}.yaml").read_text())


@every("workloads")
def test_a_values_file_renders_its_workloads(release, name):
    objects = by_kind(helm("template", "mesh", CHART, values=stored_values(release, name)))
    assert (
        sorted(objects["Deployment"]) == (SURFACES[release]["workloads"] | CHANGED_WORKLOADS)[name]
    )


def released_defaults(release):
    defaults = {}
    for name, value in SURFACES[release]["values"].items():
        *parents, key = name.split(".")
        reduce(lambda level, parent: level.setdefault(parent, {}), parents, defaults)[key] = value
    return defaults


@every_release
def test_an_upgrade_that_reuses_the_old_defaults_gives_the_step_to_take(release, tmp_path):
    """With --reuse-values, the installed chart's defaults take the place of the new chart's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(json.dumps(released_defaults(release)))
    with pytest.raises(HelmError, match="run `helm upgrade --reset-then-reuse-values`"):
        helm("template", "mesh", chart, values=stored_values(release, "cpu"))


@every("routes")
def test_a_route_answers_with_its_fields(mesh, release, name):
    route = SURFACES[release]["routes"][name]
    body = route["body"] and json.dumps(route["body"]).encode()
    with urlopen(mesh.local.url + name, body, timeout=60) as response:
        assert response.status == 200
        assert not route["fields"] or set(route["fields"]) <= json.load(response).keys()


@every_release
def test_seeded_answers_are_the_same_and_are_counted_in_the_same_metrics(mesh, release):
    for case in ANSWERS[release]["answers"]:
        ask_again(mesh, case)
    now = surface.metrics(scrape(mesh.local.url).samples)
    for name, labels in SURFACES[release]["metrics"].items():
        assert set(labels) <= set(now[name])


@pytest.mark.parametrize(
    ("release", "kind"), [("225a3c4", "mtp"), ("225a3c4", "eagle3"), ("5b27dfc", "dflash")]
)
def test_a_stored_head_makes_the_same_guesses(release, kind):
    loaded = load(STORED / "model", drafter=f"{kind}:{FOLDERS[release] / kind}")
    prompt, then = ANSWERS[release]["head_prompt"], ANSWERS[release][kind]
    dflash = kind == "dflash"
    best = (block_logits(loaded, prompt) if dflash else head_logits(loaded, prompt, [7, 8])).max(1)
    assert best.indices.tolist() == then["tokens"]
    assert best.values.tolist() == pytest.approx(then["logits"], abs=1e-3)


def test_a_disk_tiers_blocks_are_read_whole(tmp_path):
    store = DiskStore(str(disk_tier(tmp_path)), 1 << 20)
    blocks = {path.stem: path.read_bytes()[32:] for path in tmp_path.rglob("*.kv")}
    assert len(blocks) == 2
    for key, data in blocks.items():
        assert bytes(store.get(bytes.fromhex(key), len(data))) == data


def test_a_disk_tier_gives_hits_for_as_long_as_the_fingerprint_stays(mesh):
    case = ANSWERS["5b27dfc"]["disk"]
    same = mesh.client.model_info().fingerprint == case["fingerprint"]
    assert ask_again(mesh, case).usage.cached_tokens == (32 if same else 0)


def test_a_batchs_results_are_kept(mesh, tmp_path, capsys):
    folder = shutil.copytree(FOLDERS["5b27dfc"] / "batch", tmp_path / "batch")
    requests, results = folder / "requests.jsonl", folder / "results.jsonl"
    before = results.read_text().splitlines()
    flags = [f"--input-file={requests}", f"--output-file={results}", f"--base-url={mesh.local.url}"]
    run_batch.run(parse(["run-batch", *flags])[1])
    answers = [line for line in before if json.loads(line)["custom_id"] != "refused"]
    assert set(answers) < set(results.read_text().splitlines())
    outputs = "".join(path.read_text() for path in folder.glob("results.*"))
    assert set(before) <= set(outputs.splitlines())
    assert "has 3 results" in capsys.readouterr().err
