"""vLLM's flags work or say what to use; and flags can come from YAML."""

import shlex

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli.main import parse


def serve(line):
    return parse(["serve", *shlex.split(line)])[1]


def speculative(config):
    return f"m --speculative-config '{{{config}}}'"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--trust-remote-code m --enable-auto-tool-choice --enable-chunked-prefill", "m"),
        ("m -tp 2 -pp 1 -dp=1", "m --tensor-parallel-size 2"),
        ("--model m --max_num_seqs 3", "m --max-num-seqs 3"),
        ("m --max-model-len 4k", "m --max-model-len 4000"),
        ("m --max-model-len 4K", "m --max-model-len 4096"),
        ("m --max-model-len 25.6k", "m --max-model-len 25600"),
        ("m --max-model-len -1", "m"),
        ("m --dtype float --kv-cache-dtype fp8_e4m3", "m --dtype float32 --kv-cache-dtype fp8"),
        ("m --dtype float16", "m --dtype bfloat16 --keep-float16"),
        ("m --tool-call-parser qwen3_xml", "m --tool-call-parser qwen3_coder"),
        ("m --reasoning-parser glm45", "m --reasoning-parser qwen3"),
        ("m --quantization awq_marlin", "m"),
        ("m --served-model-name a b --served-model-name c", "m --served-model-name c"),
        ("--served-model-name a --served-model-name c m", "m --served-model-name c"),
        ("m --api-key a b", "--api-key a --api-key b m"),
        ("--model m --served-model-name a b", "--served-model-alias b --served-model-name a m"),
        (
            speculative('"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3'),
            "m --drafter ngram --draft-tokens 5 --ngram-max-match 3",
        ),
        (speculative('"method": "suffix"'), "m --drafter suffix"),
        (speculative('"model": "a/b"'), "m --drafter model:a/b"),
        (speculative('"method": "eagle3", "model": "a/b"'), "m --drafter eagle3:a/b"),
        (speculative('"method": "dflash", "model": "a/b"'), "m --drafter dflash:a/b"),
        (speculative('"method": "deepseek_mtp"'), "m --drafter mtp"),
    ],
)
def test_a_command_line_of_vllm_means_ours(theirs, ours):
    options = serve(theirs)
    assert options == serve(ours) and options.model == "m"


def test_what_differs_is_said(capsys):
    options = serve(speculative('"method": "ngram", "prompt_lookup_min": 2') + " --dtype half")
    assert options.dtype == "bfloat16"
    first, second = capsys.readouterr().err.splitlines()
    assert "ignoring prompt_lookup_min" in first and "half runs as bfloat16" in second


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("m -pp 2", "use --tensor-parallel-size"),
        ("--enable-expert-parallel m", "--data-parallel-attention"),
        ("m --kv-transfer-config {}", "use --prefill N"),
        ("m --seed 0", "give `seed` in a request"),
        ("m --tool-call-parser pythonic", "expected one of auto, .*hermes"),
        ("m --max-model-len 4x", "such as 4096 or 4K"),
        ("m --speculative-config ngram", "not a JSON object; or use --drafter"),
        (speculative('"method": "medusa"'), "medusa, which is not supported; see --drafter"),
        (speculative('"method": "eagle3"'), "needs a model"),
    ],
)
def test_a_flag_that_we_lack_names_its_remedy(line, remedy):
    with pytest.raises(DraftmeshError, match=remedy):
        serve(line)


def test_a_commands_own_flags_and_words_are_left_alone(as_a_child_gets):
    options = parse(["generate", "--seed", "3", "--model", "m", "--", "--max_tokens"])[1]
    assert (options.seed, options.model, options.prompt) == (3, "m", "--max_tokens")
    several = serve("m --served-model-name a b c")
    assert as_a_child_gets(several) == several


def test_the_command_line_beats_the_file_which_beats_the_environment(tmp_path, monkeypatch):
    (path := tmp_path / "flags.yaml").write_text("""
        model: m
        served-model-name: [a, b]
        max_model_len: 4K
        block-size: 32
        api-key: [x, y]
        enable-prefix-caching: false
        enforce-eager: true
        trust-remote-code: false
        revision: null
        speculative-config: {method: ngram, num_speculative_tokens: 2}
    """)
    common = "--served-model-name a b --max-model-len 4096 --drafter ngram --draft-tokens 2"
    common += " --no-enable-prefix-caching --block-size 32"
    as_written = serve(f"m {common} --api-key x y --enforce-eager")
    overridden = serve(f"n {common} --api-key z")
    monkeypatch.setenv("DRAFTMESH_BLOCK_SIZE", "8")
    assert serve(f"--config {path}") == as_written
    assert serve(f"n --api-key z --no-enforce-eager --config {path}") == overridden
    monkeypatch.setenv("DRAFTMESH_CONFIG", str(path))
    assert serve("") == as_written


@pytest.mark.parametrize("text", ["0123", "1.10", "0x1f", "12:30", "1_0", "2024-13-45"])
def test_a_value_that_yaml_takes_for_a_number_stays_as_it_was_typed(tmp_path, text):
    (path := tmp_path / "flags.yaml").write_text(f"api-key: {text}\nrevision: {text}")
    options = serve(f"m --config {path}")
    assert (options.api_key, options.revision) == ((text,), text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("colour: red", "flags.yaml: unrecognized arguments: --colour=red"),
        ("colour: false", "flags.yaml: unrecognized arguments: --no-colour"),
        ("port: 1\napi-key: [secret", "flags.yaml, line 2, is not YAML; mend it$"),
        ("- port", "must have a flag on each line"),
        ("port: many", "--port is 'many'"),
        ("max_num_seqs: 1\nmax-num-seqs: 2", "flags.yaml, line 2, sets max-num-seqs again"),
        ("api-key:", "flags.yaml has an empty api-key"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, cause):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(DraftmeshError, match=cause):
        serve(f"m --config {path}")
