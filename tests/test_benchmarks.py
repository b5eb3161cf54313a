"""The benchmarks' entry point and shared parts, with nothing timed."""

import re
import shlex

import pytest

from benchmarks import ROOT
from benchmarks.__main__ import NAMES, parse
from benchmarks.shared import turns


@pytest.mark.parametrize("name", NAMES)
def test_every_benchmark_imports_and_shows_its_help(name, capsys):
    with pytest.raises(SystemExit) as ended:
        parse([name, "--help"])
    assert ended.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")


def test_the_commands_in_the_docs_are_accepted():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    commands = re.findall(r"python -m benchmarks ([a-z][^`\n\\]*)", pages)
    assert commands
    for command in commands:
        benchmark, _ = parse(shlex.split(command))
        assert callable(benchmark.run)


def test_settings_take_turns_in_alternating_order(monkeypatch):
    monkeypatch.setattr(turns, "wait_until_idle", lambda: None)
    order = []

    def setting(name):
        return lambda prompt, _: order.append(name) or turns.Run(prompt, 0, 1, 1, 1)

    runs = turns.alternating({name: setting(name) for name in "ab"}, "xyz", 1)
    assert "".join(order) == "abbaab"
    assert [[run.answer for run in its] for its in runs.values()] == [list("xyz")] * 2
