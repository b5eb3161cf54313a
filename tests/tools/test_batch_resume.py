"""Which results `run-batch` keeps when something has changed between two runs."""

import json
from types import SimpleNamespace

import httpx2
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.batch.files import open_results
from draftmesh.tools.cli import run_batch
from draftmesh.tools.cli.main import parse


@pytest.fixture
def server(monkeypatch):
    """Its answer is the prompt and its weights, with the status in `statuses` or else 200."""
    state = SimpleNamespace(weights="old", next_weights=None, statuses={}, asked=[], down=False)

    def handle(request):
        if state.down:
            raise httpx2.ConnectError("refused")
        if request.method == "GET":
            model = {"id": "m", "system_fingerprint": state.weights}
            state.weights = state.next_weights or state.weights
            return httpx2.Response(200, json={"data": [model]})
        state.asked.append(prompt := json.loads(request.content)["prompt"])
        status = state.statuses.get(prompt, 200)
        text = f"{prompt} {state.weights}" if status == 200 else str(status)
        return httpx2.Response(status, json={"text": text, "system_fingerprint": state.weights})

    transport = httpx2.MockTransport(handle)
    monkeypatch.setattr(run_batch, "open_client", lambda *_: httpx2.Client(transport=transport))
    return state


@pytest.fixture
def run(server, tmp_path):
    def run(**prompts):
        """Gives the prompts that were sent."""
        lines = (
            {"custom_id": key, "url": "/v1/completions", "body": {"prompt": prompt}}
            for key, prompt in prompts.items()
        )
        (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
        server.asked.clear()
        flags = ["-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", "--base-url=http://127.0.0.1:1"]
        run_batch.run(parse(["run-batch", *flags])[1])
        return sorted(server.asked)

    return run


def texts(path):
    lines = map(json.loads, path.read_text().splitlines())
    return sorted(line["response"]["body"]["text"] for line in lines)


def test_edited_and_removed_lines_lose_their_results_to_a_file_beside(run, tmp_path):
    run(a="one", b="two", c="three")
    (tmp_path / "out").chmod(0o600)
    assert run(a="one", b="edited", d="new") == ["edited", "new"]
    assert texts(tmp_path / "out") == ["edited old", "new old", "one old"]
    assert texts(tmp_path / "out.replaced") == ["three old", "two old"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("out*")} == {0o600}
    assert run(d="new", a="one", b="edited") == []


def test_other_weights_answer_everything_again(run, server, tmp_path):
    run(a="one", b="two")
    server.weights = "new"
    assert run(a="one", b="two") == ["one", "two"]
    assert texts(tmp_path / "out") == ["one new", "two new"]
    assert texts(tmp_path / "out.replaced") == ["one old", "two old"]


def test_weights_that_change_during_a_run_stop_it(run, server, tmp_path):
    server.next_weights = "new"
    with pytest.raises(DraftmeshError, match=r"changed its model during the run; run .* again"):
        run(a="one")
    assert texts(tmp_path / "out") == []


def test_a_failure_is_sent_again_until_its_line_or_the_server_is_corrected(run, server, tmp_path):
    server.statuses = {"typo": 400, "long": 400}
    run(a="one", b="typo", c="long")
    assert run(a="one", b="two", c="long") == ["long", "two"]
    assert texts(tmp_path / "out") == ["400", "one old", "two old"]
    server.statuses = {}
    assert run(a="one", b="two", c="long") == ["long"]
    assert texts(tmp_path / "out") == ["long old", "one old", "two old"]
    assert texts(tmp_path / "out.replaced") == ["400", "400"]


@pytest.mark.parametrize("statuses", [{"one": 400, "two": 404}, {"two": 500}])
def test_it_is_an_error_if_every_line_or_the_server_failed(run, server, statuses):
    server.statuses = statuses
    for _ in range(2):
        with pytest.raises(DraftmeshError, match=f"of which {len(statuses)} failed; mend"):
            run(a="one", b="two")


def test_a_server_that_is_away_costs_no_result_that_may_hold(run, server, tmp_path, capsys):
    run(a="one", b="two")
    server.down = True
    run(a="one", b="two")
    assert "kept 2 results that may be outdated: the connection" in capsys.readouterr().err
    with pytest.raises(DraftmeshError, match="the connection"):
        run(a="one", b="edited")
    assert texts(tmp_path / "out") == ["one old"]


def test_another_batchs_results_are_left_alone(run, tmp_path):
    run(a="one")
    with pytest.raises(DraftmeshError, match="is no result of this batch"):
        run(b="two")
    assert texts(tmp_path / "out") == ["one old"]


def test_the_output_stays_locked_when_it_is_rewritten(run, tmp_path):
    run(a="one", b="two")
    with open_results(tmp_path / "out", ["a"]) as results:
        del results.current["b"]
        assert results.set_aside() == 1
        with pytest.raises(DraftmeshError, match="another run is writing"):
            run(a="one")
