"""`--help` has headings, and an unknown flag gets the name to use."""

import re

import pytest

from draftmesh.config.flags import flags_of
from draftmesh.config.options import ServeOptions
from draftmesh.config.unknown_flags import _LLAMA_CPP
from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli.help_groups import GROUPS, HEADINGS
from draftmesh.tools.cli.main import parse


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    return capsys.readouterr().out


def refusal(line):
    with pytest.raises(DraftmeshError) as error:
        parse(line.split())
    return str(error.value)


def test_each_flag_of_serve_has_a_heading_and_the_common_ones_come_first(capsys):
    assert HEADINGS.keys() == flags_of(ServeOptions).keys() - {"model"} | {"config"}
    text = help_of("serve", capsys)
    assert text.startswith("usage: draftmesh serve MODEL [flags]\n")
    assert re.findall(r"^(\S.*):$", text, re.M)[2:] == [*GROUPS]
    assert re.findall(r"^  (--[\w-]+)", text, re.M)[:3] == ["--config", "--host", "--http-port"]


def test_a_commands_own_flags_come_first_and_no_heading_is_empty(capsys):
    text = help_of("kvcache", capsys)
    assert text.index("--pool") < text.index("common:") and "drafting:" not in text


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("serve m --ctx-size 4096", "--ctx-size is llama.cpp's: use --max-model-len"),
        ("serve m --ctx_size=4096", "use --max-model-len"),
        ("serve -c 4096 m", "use --max-model-len"),
        ("serve m -ngl 99", "-ngl is llama.cpp's: use --device cuda"),
        ("serve -hf org/name:Q4_K_M", "-hf is llama.cpp's: give the file, or REPO:TYPE, as MODEL"),
        ("serve -m x.gguf --api-key k", "as MODEL"),
        ("serve m --temp 0.5", """--override-generation-config '{"temperature": 0.8}'"""),
        ("generate Hi --temp 0.5", "use --temperature;"),
        ("serve m --max-model-length 9", "use --max-model-len;"),
        ("serve m --drafer ngram", "for --drafer, use --drafter;"),
        ("serve m --no-enable-prefix-cache", "use --no-enable-prefix-caching;"),
        ("serve m --prot 80", "use --port;"),
        ("serve m -host x", "use --host;"),
        ("serve m --tensor-parallel 2", "use --tensor-parallel-size;"),
        ("serve m --hf-overrides.rope_theta=5", "use --hf-overrides;"),
        ("serve m --confg x", "use --config;"),
        ("serve m --apikey s3cret", ": --apikey; for --apikey, use --api-key; see"),
        ("kvcache -c 4096", ": -c 4096; see"),
    ],
)
def test_an_unknown_flag_gets_the_name_to_use(line, remedy):
    assert remedy in refusal(line)


def test_so_does_one_in_a_file(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("ctx-size: 4096")
    assert "use --max-model-len" in refusal(f"serve m --config={path}")


def test_serve_has_a_remedy_for_every_listed_flag_of_llama_cpp():
    for word in (word for names, _ in _LLAMA_CPP for word in names.split()):
        assert f"{word} is llama.cpp's" in refusal(f"serve m {word}")


def test_a_prompt_may_look_like_one():
    assert parse(["generate", "--", "-ngl"])[1].prompt == "-ngl"
