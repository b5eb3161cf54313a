"""What benchmarks/peers decides without timing anything."""

from pathlib import Path

import pytest

from benchmarks import peers
from benchmarks.__main__ import parse
from benchmarks.peers import one_stream, perplexity, results
from benchmarks.shared import turns
from draftmesh.errors import DraftmeshError


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """In a folder with `m.gguf`, the first of two parts of another file, and `bin/llama-server`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("LLAMA_SERVER", raising=False)
    Path("bin").mkdir()
    for name in ("m.gguf", "m-00001-of-00002.gguf", "bin/llama-server"):
        Path(name).touch(mode=0o755)
    return lambda flags: peers.plan(parse(["peers", "prompts.jsonl", *flags.split()])[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model m.gguf", "no llama-server on PATH; give LLAMA_SERVER="),
        ("--model m.gguf --llama-server bin", "bin is not a program"),
        ("--model m.gguf --llama-server bin/llama-server", "no .*bin/llama-perplexity"),
        ("--model m.gguf other.gguf", "no GGUF file .*/other.gguf"),
        ("--model m-00001-of-00002.gguf", "no GGUF file .*/m-00002-of-00002.gguf"),
        ("--model m.gguf --draft-model a/b", "GGUF files for all"),
        ("--model m.gguf --only transformers", "needs a safetensors checkpoint"),
        ("--only batch", "batch needs a GGUF file"),
        ("--llama-server bin/llama-server", "llama-server needs a GGUF file"),
    ],
)
def test_what_is_missing_is_named_before_anything_starts(plan, flags, message):
    with pytest.raises(DraftmeshError, match=message):
        plan(flags)


def test_llama_server_is_needed_only_by_its_sections_and_is_found_on_path(plan, monkeypatch):
    assert {"greedy", "streams", "transformers"} <= set(plan(""))
    assert plan("--model m.gguf --only streams footprint") == ["footprint", "streams"]
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert plan("--model m.gguf --only greedy") == ["greedy"]


@pytest.mark.parametrize(("plain_seconds", "lead"), [(3.5, 3.0), (2.0, 2.0)])
def test_the_lead_is_over_the_setting_that_did_best(plain_seconds, lead):
    def runs(*seconds):
        return [turns.Run("", 0, 10, each, 10) for each in seconds]

    timed = {"ours, drafted": runs(1, 1), "drafted": runs(3, 3), "plain": runs(plain_seconds)}
    assert one_stream.lead_over_best(timed, ["drafted", "plain"]) == pytest.approx(lead)


def test_changed_answers_are_counted_within_an_engine():
    answers = {
        "ours, drafted": "ab",
        "ours, plain": "ab",
        "llama-server, n-grams, -fa on": "xyz",
        "llama-server, plain, -fa off": "xw",
    }
    runs = {n: [turns.Run(a, 0, 1, 1, 1) for a in its] for n, its in answers.items()}
    rows = results.speed_table("", runs, "ours, drafted").rows
    assert [row["answers that drafts changed"] for row in rows] == ["0 of 2", "", "1 of 2", ""]
    with pytest.raises(AssertionError, match="changed answer 2"):
        turns.require_equal(*list(runs.values())[2:])


@pytest.mark.parametrize(("start", "firsts"), [([], [0, 512]), ([-1], [-1, -1])])
def test_a_start_token_replaces_the_first_of_each_perplexity_chunk(start, firsts):
    chunks = perplexity.chunks_of(list(range(1500)), start, 2)
    assert chunks == [[firsts[0], *range(1, 512)], [firsts[1], *range(513, 1024)]]
