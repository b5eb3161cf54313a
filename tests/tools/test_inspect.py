import json
import re
import subprocess
import sys

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli import inspect
from support.checkpoints import edit_json, write_checkpoint
from support.commands import fails_with
from support.hybrids import write_hybrid

# Llama 3.1 8B's sizes.
LARGE = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.fixture
def report(capsys):
    def of(model, **flags):
        inspect.run(inspect.InspectOptions(model=str(model), device="cpu", **flags))
        return capsys.readouterr().out

    return of


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LARGE))
    return path


def test_a_config_alone_gives_the_sizes(config, report):
    texts = [report(config.parent), report(config), report(config.rename(config.parent / "a.json"))]
    for text in texts:
        assert "can be served, going by its config alone" in text
        assert "about 15.0 GiB, as bfloat16" in text
        assert "16.0 GiB for a sequence of 131072 tokens" in text
        start, whole = map(float, re.search(r"([\d.]+) GiB to start, ([\d.]+) GiB", text).groups())
        assert start > 15.7 and whole - start == pytest.approx(15.75, abs=0.11)


def test_the_sizes_follow_the_flags(config, report):
    text = report(config, quantization="int8", kv_cache_dtype="fp8", max_model_len=8192)
    assert "about 7.5 GiB, as int8" in text
    assert re.search(r"51\d\.\d MiB for a sequence of 8192 tokens", text)
    with pytest.raises(DraftmeshError, match="--tensor-parallel-size to one of 1, 2, 4, 8"):
        report(config, tensor_parallel_size=3)


def test_the_drafter_is_the_one_that_auto_takes(report, tmp_path):
    assert re.search(r"drafter +mtp \(", report(write_hybrid(tmp_path)))


def test_an_embedding_model_has_no_cache_and_no_drafter(target, report):
    lines = report(target, convert="embed").splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["model", "weights", "memory"]
    assert "an embedding model" in lines[1]


def test_a_model_is_inspected_without_torch(target):
    program = (
        "import sys; from draftmesh.tools.cli.inspect import *; "
        "run(InspectOptions(model=sys.argv[1], device='cpu')); assert 'torch' not in sys.modules"
    )
    text = subprocess.check_output([sys.executable, "-c", program, target], text=True)
    assert text.startswith(f"{target} can be served\n")
    assert re.search(r"drafter +suffix, recycle", text)


def test_what_serve_would_refuse_gets_one_sentence(config, report, tmp_path):
    edit_json(config, architectures=["BloomForCausalLM"])
    fails_with("unsupported architecture BloomForCausalLM", "inspect", config)
    folder = write_checkpoint(tmp_path / "model", shard_size="100KB")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(DraftmeshError, match=r"has no tokenizer\.json"):
        report(folder)
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(DraftmeshError, match=r"has the tensor model\.layers\.1\."):
        report(folder)


@pytest.mark.parametrize("changes", [{"num_key_value_heads": [8, 4]}, {"hidden_size": None}])
def test_a_config_that_cannot_be_run_is_not_called_damaged(config, report, changes):
    edit_json(config, **changes)
    with pytest.raises(DraftmeshError, match=next(iter(changes))) as caught:
        report(config)
    assert not re.search("is damaged|download", str(caught.value))
