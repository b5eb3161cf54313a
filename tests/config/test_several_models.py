import json
from dataclasses import replace

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime import cuda
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher import LocalMesh
from draftmesh.tools.launcher.memory import Footprint, share_memory, total_bytes


def models_of(*arguments):
    return parse(["serve", *map(str, arguments)])[1].models


@pytest.fixture
def from_file(tmp_path):
    def read(text, *flags, command="serve"):
        (path := tmp_path / "flags.yaml").write_text(text)
        return parse([command, f"--config={path}", *flags])[1].models

    return read


@pytest.mark.parametrize("words", ["a b c --max-num-seqs 3", "--max-num-seqs 3 a b c"])
def test_flags_on_the_command_line_hold_for_all_models(words):
    models = models_of(*words.split())
    assert [(each.model, each.max_num_seqs) for each in models] == [("a", 3), ("b", 3), ("c", 3)]


def test_a_models_own_flags_come_before_those_for_all(from_file):
    text = """
    max-num-seqs: 3
    models:
      - {model: a, served-model-name: [chat, old], max_num_seqs: 5, drafter: [suffix, ngram]}
      - b
    """
    a, b = from_file(text, "--verifiers=2")
    assert (a.served_names, a.max_num_seqs, a.verifiers) == (("chat", "old"), 5, 2)
    assert (b.served_names, b.max_num_seqs, b.verifiers) == (("b",), 3, 2)
    assert (a.drafter, b.drafter) == (("suffix", "ngram"), ())
    assert [each.model for each in from_file(text, "c")] == ["c"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("models: [a, a]", "two models are named a"),
        ("models: [a, {model: b, served-model-alias: a}]", "two models are named a"),
        ("models: [a, b]\nrevision: main", "--revision is for one model"),
        ("models: [a, b]\nlora-modules: x=y", "--lora-modules is for one model"),
        ("models: [a, {model: b, api-key: s3cret}]", "--api-key is for all models"),
        ("models: [a, {model: b, apikey: s3cret}]", "unrecognized arguments: --apikey"),
        ("models: [a, {model: b, http-port: 1}]", "--http-port is for all models"),
        ("models: [a, {verifiers: 2}]", "needs one `model`"),
        ("models: [a, {model: b, verifiers: many}]", "--verifiers is 'many'"),
        ("models: [a]\nmodel: b", "both `model` and `models`"),
        ("models: []", "MODEL is required"),
    ],
)
def test_a_flag_in_the_wrong_place_is_refused(from_file, text, problem):
    with pytest.raises(DraftmeshError, match=problem) as caught:
        from_file(text)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("flag", ["--api-key first", "--api-key=first", "--admin_key=first"])
def test_a_further_key_is_not_taken_for_a_model(flag):
    with pytest.raises(DraftmeshError, match=r"unrecognized arguments: \.\.\.; put the flags last"):
        models_of(*flag.split(), "s3cret", "a")


def test_a_prompt_is_still_one_word():
    with pytest.raises(DraftmeshError, match="unrecognized arguments: world"):
        parse(["generate", "Hello", "world"])


def test_a_gateway_needs_each_models_verifiers(from_file):
    with pytest.raises(DraftmeshError, match="its own `verifier-address`"):
        from_file("models: [a, b]", command="gateway")
    entry = json.dumps({"model": "b", "verifier-address": "b:1"})
    options = parse(["gateway", "a", entry])[1]
    assert [each.verifier_address for each in options.models] == [("127.0.0.1:50052",), ("b:1",)]


def test_an_adapters_name_is_not_another_models(from_file):
    for entry, problem in (("a", "base model's name"), ("x", "two models have an adapter")):
        text = f"models: [{{model: a, lora-modules: x=p}}, {{model: b, lora-modules: {entry}=q}}]"
        options = from_file(text, "--port=0", "--http-port=0")[0]
        with pytest.raises(DraftmeshError, match=problem), LocalMesh(options):
            pass


@pytest.fixture
def footprints(target):
    def make(*own_flags):
        [options] = models_of(target, "--max-num-seqs=100000", "--device=cpu")
        return [
            Footprint(
                replace(options, served_model_name=f"m{n}", **own), Checkpoint(str(target)), None
            )
            for n, own in enumerate(own_flags)
        ]

    return make


def sizes(models, free_memory, free_shm=1 << 50):
    pools = share_memory(models, free_memory, free_shm)
    return [total_bytes(each.options, its) for each, its in zip(models, pools, strict=True)]


def test_models_share_half_of_what_all_their_weights_leave(footprints):
    models = footprints({}, {"kv_cache_memory_bytes": 1 << 30}, {})
    fixed = sum(each.weight_bytes + each.process_bytes for each in models) + (1 << 30)
    expected = pytest.approx([1 << 28, 1 << 30, 1 << 28], rel=0.01)
    assert sizes(models, fixed + (1 << 30)) == expected
    assert sum(sizes(models, 1 << 40, free_shm=2 << 30)) <= 2 << 30
    with pytest.raises(DraftmeshError, match=r"the models need .* \(m0 .*, m1 .*, m2 .*\), but"):
        sizes(models, fixed)


def test_models_on_one_gpu_need_their_shares(footprints, monkeypatch):
    monkeypatch.setattr(cuda, "_call", lambda name: [2])
    assert sizes(footprints({"device": "cuda:0"}, {"device": "cuda:1"}), 1 << 40) == [0, 0]
    with pytest.raises(DraftmeshError, match="m0 and m1 would compete for the memory of cuda:0"):
        sizes(footprints({"device": "cuda"}, {"device": "cuda"}), 1 << 40)


def test_an_admin_key_keeps_room_for_a_second_set_of_weights(footprints):
    [plain], [changing] = footprints({}), footprints({"admin_key": ("s3cret",)})
    free = plain.process_bytes + 5 * plain.weight_bytes + (1 << 20)
    [[before], [after]] = sizes([plain], free), sizes([changing], free)
    assert before - after == pytest.approx(plain.weight_bytes / 2, rel=0.1)


def test_the_host_tier_of_pools_on_gpus_counts(footprints, monkeypatch):
    monkeypatch.setattr(cuda, "_call", lambda name: [1])
    tier = {"kv_disk_dir": "blocks", "kv_host_bytes": 8 << 30}
    plain, tiered, on_cpu = footprints({"device": "cuda"}, {"device": "cuda"} | tier, tier)
    assert tiered.process_bytes - (8 << 30) == plain.process_bytes == on_cpu.process_bytes
    assert sizes([tiered], 10 << 30) == [0]
    with pytest.raises(DraftmeshError, match=r"the host tier needs 8.* lower --kv-host-bytes"):
        sizes([tiered], 8 << 30)
