"""`draftmesh run-batch`, against a mesh from `draftmesh.serve`."""

import json
from urllib.request import Request, urlopen

import httpx2
import psutil
import pytest

import draftmesh
from draftmesh.errors import DraftmeshError
from draftmesh.tools.batch import client as batch_client
from draftmesh.tools.batch.files import BatchRequest, open_results
from draftmesh.tools.cli import run_batch
from draftmesh.tools.cli.main import parse
from support.commands import free_port, run

HI = [{"role": "user", "content": "Hi"}]
SHORT = {"max_tokens": 4, "temperature": 0}
LINES = [
    {"custom_id": id_, "method": "POST", "url": url, "body": SHORT | body}
    for id_, url, body in [
        ("chat", "/v1/chat/completions", {"model": "a", "messages": HI, "stream": True}),
        ("text", "/v1/completions", {"model": "b", "prompt": "one\u2028two"}),
        ("bad", "/v1/completions", {"model": "c", "prompt": "Hi"}),
    ]
]


@pytest.fixture(scope="module")
def client(target):
    before = set(psutil.Process().children())
    flags = {"served_model_name": ["a", "b"], "api_key": "key", "max_model_len": "0.1k"}
    with draftmesh.serve(target, drafter="none", trust_remote_code=True, **flags) as client:
        yield client
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def files(tmp_path):
    lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
    (tmp_path / "in").write_text("".join(lines))
    return tmp_path / "in", tmp_path / "out"


def answer(files, url, key="key"):
    flags = ["-i", str(files[0]), "-o", str(files[1]), f"--base-url={url}", f"--api-key={key}"]
    run_batch.run(parse(["run-batch", *flags])[1])


def results(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert sorted(line["custom_id"] for line in lines) == ["bad", "chat", "text"]
    return {line["custom_id"]: line["response"] for line in lines}


def test_serve_takes_flags_as_keywords_and_has_several_names(client):
    info = client.model_info()
    assert (info.name, info.max_model_len) == ("a", 100)
    with urlopen(Request(f"{client.url}/v1/models", headers={"x-api-key": "key"})) as reply:
        assert [model["id"] for model in json.load(reply)["data"]] == ["a", "b"]
    with draftmesh.Client(client.address, api_key="key") as other:
        assert other.model_info() == info


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"colour": "red"}, "unrecognized arguments: --colour"),
        ({"max_num_seqs": 0}, "--max-num-seqs is '0'"),
        ({"port": 8000, "http_port": 8000}, "what vLLM calls --port is --http-port"),
    ],
)
def test_serve_raises_for_a_bad_keyword(target, flags, cause):
    with pytest.raises(DraftmeshError, match=cause), draftmesh.serve(target, **flags):
        pass


def test_a_batch_is_answered_by_a_mesh_of_its_own(client, target, files):
    flags = ["--model", target, "--served-model-name", "a", "b"]
    done = run("run-batch", "-i", files[0], "-o", files[1], "--drafter=none", *flags)
    assert done.stderr.endswith("has 3 results (0 from before), of which 1 failed\n")
    got = results(files[1])
    [chat], [text] = (got[name]["body"]["choices"] for name in ("chat", "text"))
    assert chat["message"]["content"] == draftmesh.join(client.generate(HI, **SHORT)).text
    assert text["text"] == draftmesh.join(client.generate("one\u2028two", **SHORT)).text
    assert got["bad"]["status_code"] == 404
    assert got["text"]["body"]["id"] == f"cmpl-{got['text']['request_id']}"


@pytest.mark.parametrize("torn", [0, 1, 40, -1])
def test_a_run_resumes_wherever_it_was_cut_off(client, files, torn):
    answer(files, client.url)
    first, second, _ = files[1].read_bytes().splitlines(keepends=True)
    files[1].write_bytes(first + second[:torn])
    answer(files, client.url)
    whole = files[1].read_bytes()
    assert whole.startswith(first) and results(files[1])
    answer(files, f"http://127.0.0.1:{free_port()}")  # nothing is left to send
    assert files[1].read_bytes() == whole


def test_a_failure_that_is_not_the_requests_is_no_result(client, files):
    with pytest.raises(DraftmeshError, match=r"check --api-key; run .* again to resume"):
        answer(files, client.url, "wrong")
    with pytest.raises(DraftmeshError, match=r"the connection to .* failed"):
        answer(files, f"http://127.0.0.1:{free_port()}")
    assert files[1].read_text() == ""


def test_a_busy_server_is_asked_again_for_a_time(monkeypatch):
    monkeypatch.setattr(batch_client, "_PAUSE_SECONDS", 0.01)
    statuses = iter([429, 503, 200])
    transport = httpx2.MockTransport(lambda _: httpx2.Response(next(statuses, 503), json={}))
    request, client = BatchRequest("x", "/completions", {}), httpx2.Client(transport=transport)
    assert batch_client.send(client, "http://127.0.0.1", 60, request) == (200, "", {})
    with pytest.raises(DraftmeshError, match="answered 503 for"):
        batch_client.send(client, "http://127.0.0.1", 0.02, request)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "must have a custom_id"),
        (json.dumps(LINES[0]), "an earlier line has its custom_id"),
        (json.dumps(LINES[0] | {"url": "/v1/../metrics"}), "must be a POST to a url such as"),
    ],
)
def test_a_bad_line_is_refused_before_any_is_sent(files, line, cause):
    files[0].write_text(files[0].read_text() + line)
    with pytest.raises(DraftmeshError, match=f"line 4, is no batch request: .*{cause}"):
        answer(files, f"http://127.0.0.1:{free_port()}")


def test_a_file_that_is_not_this_batchs_output_is_left_alone(files):
    url, other = f"http://127.0.0.1:{free_port()}", {"custom_id": "x", "response": {}}
    for text in ("notes", json.dumps(other) + "\n", files[0].read_text()):
        files[1].write_text(text)
        with pytest.raises(DraftmeshError, match="line 1, is no result of this batch"):
            answer(files, url)
        assert files[1].read_text() == text
    files[1].unlink()
    with open_results(files[1], ()), pytest.raises(DraftmeshError, match="another run is writing"):
        answer(files, url)
