"""--hf-overrides and --override-generation-config."""

import json

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.overrides import overridden
from draftmesh.model.checkpoint.successor import open_successor
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.multimodal import text_config
from draftmesh.model.families.rope import read_rope
from draftmesh.tools.cli import inspect
from draftmesh.tools.cli.main import parse
from draftmesh.v1.common_pb2 import Sampling
from gateway.request.sampling import SamplingRules
from support.checkpoints import edit_json
from support.gguf_files import write_gguf
from verifier_svc.distributed.protocol import settings

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def options_for(model, overrides, command="verifier"):
    return parse([command, str(model), "--hf-overrides", json.dumps(overrides)])[1]


@pytest.mark.parametrize(
    "stored",
    [{"rope_theta": 7, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 7}}],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 9}, ("linear", 9)),
        ({"rope_scaling": YARN}, ("yarn", 7)),
        ({"rope_parameters": YARN}, ("yarn", 7)),
        ({"rope_parameters": YARN | {"rope_theta": 9}}, ("yarn", 9)),
        ({"rope_scaling": None}, ("default", 7)),
    ],
)
def test_a_rope_is_overridden_in_either_spelling(stored, overrides, expected):
    config = overridden(stored | {"max_position_embeddings": 256}, overrides)
    rope = read_rope(Fields(config, "m"), 16)
    assert (rope.kind, rope.theta) == expected


@pytest.mark.parametrize("nested", [False, True])
def test_the_text_models_keys_hold_with_or_without_a_wrapper(nested):
    own = {"hidden_size": 8, "tie_word_embeddings": True, "sliding_window": 4}
    wrapper = {"model_type": "gemma3", "tie_word_embeddings": True, "text_config": own}
    given = {"tie_word_embeddings": False, "sliding_window": None}
    for stored in (own, wrapper):
        config = text_config(overridden(stored, {"text_config": given} if nested else given), "m")
        assert (config["hidden_size"], config["tie_word_embeddings"]) == (8, False)
        assert "sliding_window" not in config


def test_a_folder_and_a_gguf_file_get_a_longer_context(target, tmp_path):
    write_gguf(target, tmp_path / "model.gguf")
    for model in (target, tmp_path / "model.gguf"):
        assert Checkpoint(str(model)).config.max_length == 256
        running = Checkpoint.from_flags(options_for(model, {"rope_scaling": YARN}))
        assert running.config.max_length == 1024
        assert open_successor(str(model), running).config == running.config


def test_inspect_follows_them(target, capsys):
    inspect.run(options_for(target / "config.json", {"rope_scaling": YARN}, "inspect"))
    assert "a context of 1024 tokens" in capsys.readouterr().out


def test_null_drops_a_refused_key(copy):
    edit_json(copy / "config.json", attention_clip=3)
    with pytest.raises(DraftmeshError, match="null with --hf-overrides"):
        Checkpoint(str(copy))
    assert Checkpoint.from_flags(options_for(copy, {"attention_clip": None})).config.layers


def test_a_misspelt_key_is_refused(target):
    with pytest.raises(DraftmeshError, match="did you mean max_position_embeddings"):
        Checkpoint.from_flags(options_for(target, {"max_position_embedding": 9}))


def test_nodes_compare_them_in_any_order(target):
    given = (
        {"rope_theta": 9},
        {"rope_theta": 9, "eos_token_id": 3},
        {"eos_token_id": 3, "rope_theta": 9},
    )
    one, two, three = (settings(options_for(target, each)) for each in given)
    assert one != two == three


def test_numbers_stay_numbers_in_a_config_file(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("""
        override_generation_config: {temperature: 0.5}
        models:
          - {model: a, served-model-name: 0123, hf-overrides: {rope_theta: 1e6, x: {y: [2, "3"]}}}
          - b
    """)
    a, b = parse(["serve", f"--config={path}"])[1].models
    assert json.loads(a.hf_overrides) == {"rope_theta": 1e6, "x": {"y": [2, "3"]}}
    assert (a.served_model_name, b.hf_overrides) == ("0123", None)
    assert json.loads(b.override_generation_config) == {"temperature": 0.5}


@pytest.mark.parametrize(
    "flag",
    [
        "--hf-overrides=[]",
        '--hf-overrides={"a":NaN}',
        '--override-generation-config={"temprature":1}',
        '--override-generation-config={"top_p":7}',
        '--override-generation-config={"top_k":"many"}',
    ],
)
def test_a_bad_value_is_refused_at_once(flag):
    with pytest.raises(DraftmeshError, match="expected a JSON object"):
        parse(["serve", "m", flag])


def test_defaults_come_from_the_request_then_the_flag_then_the_file(copy):
    edit_json(copy / "generation_config.json", do_sample=False, top_k=5, top_p=0.5, min_p=0.25)
    checkpoint, flag = Checkpoint(str(copy)), '{"temperature": 0.5, "top_k": 7, "min_p": null}'
    rules = SamplingRules(checkpoint.files, Vocabulary(checkpoint), 20, flag)
    got = rules.resolve(Sampling(top_k=9), 100, False)
    assert (got.temperature, got.top_k, got.top_p, got.min_p) == (0.5, 9, 0.5, 0)
