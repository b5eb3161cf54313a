import json

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli import bench
from draftmesh.tools.cli.main import parse


@pytest.fixture
def run(tmp_path, capsys):
    def run(*flags, prompts=("Hello", "Why not?")):
        path = tmp_path / "prompts.json"
        path.write_text(json.dumps([{"prompt": p, "category": f"${p[0]}^$"} for p in prompts]))
        bench.run(parse(["bench", f"--prompts={path}", "--max-tokens=11", *flags])[1])
        return capsys.readouterr().out

    return run


def test_both_doors_give_the_same_counts(mesh, run):
    native = json.loads(run(f"--target={mesh.address}", "--json", "--concurrency=2"))
    http = json.loads(run(f"--base-url={mesh.local.url}", "--json"))
    for name in ("prompt_tokens", "completion_tokens", "tokens_per_step", "acceptance"):
        assert native[name] == http[name] > 0
    assert native["by_source"]["model"]["acceptance"] == 1
    assert native["by_depth"]["4"]["acceptance"] == 1
    assert (native["late_drafts"], native["execute_ms_per_step"] > 0) == (0, True)
    assert not {"late_drafts", "execute_ms_per_step", "by_source"} & set(http)


def test_the_table_and_the_plot_have_the_breakdowns(mesh, run, tmp_path):
    table = run(f"--target={mesh.address}", f"--plot={tmp_path}/plot.svg")
    assert {"source", "model", "category", "$H^$", "late_drafts"} <= set(table.split())
    assert "Acceptance by source" in (tmp_path / "plot.svg").read_text()


def test_a_refused_prompt_is_named(mesh, run):
    with pytest.raises(DraftmeshError, match=r"prompt 2 failed: .*the prompt is too long"):
        run(f"--target={mesh.address}", prompts=["Hello", "x" * 3000])
