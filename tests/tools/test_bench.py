"""`bench` against a made-up server of OpenAI's API. tests/mesh has it against a mesh."""

import itertools
import json
import statistics
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.bench.http_client import HttpClient
from draftmesh.tools.bench.load import arrivals, drive
from draftmesh.tools.bench.measure import Measurement
from draftmesh.tools.bench.prompts import read_prompts
from draftmesh.tools.bench.report import make_report
from draftmesh.tools.cli import bench
from draftmesh.tools.cli.main import parse
from draftmesh.v1.gateway_pb2 import Usage
from support.commands import free_address

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
WORD = {"choices": [{"delta": {"content": "Hi"}}], "usage": None}
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def stream(*chunks):
    events = (f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)
    return 200, ": ping\n\n" + "".join(events)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, '{"data": [{"id": "listed"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.reply(*self.server.answer)

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if text[0] == ":" else "text/plain")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        """Quiet."""


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answer = [], stream(ROLE, WORD, WORD, END, USAGE)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")

    def run(*flags):
        common = ["--prompts=prompts.txt", f"--base-url={server.url}", "--json"]
        bench.run(parse(["bench", *common, *flags])[1])
        return json.loads(capsys.readouterr().out)

    return run


def test_requests_are_in_openais_form(server, run):
    run("--count=1")
    run(
        "--count=1", f"--base-url={server.url}/v1/", "--served-model-name=m", "--api-key=k", "--raw"
    )
    common = {"max_tokens": 96, "temperature": 0, "stream": True}
    common["stream_options"] = {"include_usage": True}
    messages = [{"role": "user", "content": "One"}]
    assert server.seen == [
        ("/v1/chat/completions", None, common | {"model": "listed", "messages": messages}),
        ("/v1/completions", "Bearer k", common | {"model": "m", "prompt": "One"}),
    ]


def test_a_prompt_of_token_ids_is_completed_and_its_answer_kept(server):
    first = {"choices": [{"text": "Hi", "token_ids": [5, 6]}]}
    last = {"choices": [{"text": "!", "token_ids": [7], "finish_reason": "length"}]}
    server.answer = stream(first, last)
    measured = HttpClient(f"{server.url}/v1", None, None).measure([1, 2], "m")
    [(path, _, body)] = server.seen
    assert (path, body["prompt"]) == ("/v1/completions", [1, 2])
    assert (measured.text, measured.token_ids) == ("Hi!", [5, 6, 7])


def test_what_a_server_does_not_report_is_left_out(server, run):
    figures = run("--request-rate=1000")
    assert (figures["prompt_tokens"], figures["completion_tokens"]) == (14, 6)
    assert not [
        name for name in figures if any(w in name for w in ("step", "accept", "late", "by_"))
    ]
    server.answer = stream(WORD, END)
    assert {name for name in run() if "token" in name} == {
        "first_token_ms_p50",
        "first_token_ms_p95",
    }


def test_unicodes_own_line_ends_do_not_split_an_event(server, run):
    server.answer = stream({"choices": [{"delta": {"content": "a\u2028b\x85c"}}]}, END, USAGE)
    assert run()["requests"] == 2


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, '{"error": {"message": "who?"}}'), r"answered 401: who\?; check --api-key"),
        ((502, "<html>"), "answered 502: <html>"),
        (stream(WORD, {"error": {"message": "out of memory"}}), "broke off: out of memory"),
        (stream(WORD), "ended its stream before its answer"),
        (stream(ROLE), "streamed nothing"),
        ((200, "data: [1"), "did not answer as OpenAI's API does"),
    ],
)
def test_a_failed_request_ends_the_run_with_its_cause(server, run, answer, cause):
    server.answer = answer
    with pytest.raises(DraftmeshError, match=f"prompt 1 failed: .*{cause}"):
        run()
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--plot=absent/plot.png", "cannot write absent/plot.png"),
        ("--plot=plot.txt", "names no image format"),
        ("--base-url=localhost:8000", "expected a URL"),
        (f"--base-url=http://{free_address()}", "is the server running"),
        ("--model=m", "--served-model-name"),
        ("--request-rate=nan", "requests a second"),
    ],
    ids=range(6),
)
def test_a_bad_flag_is_refused_before_any_request(server, run, flag, cause):
    with pytest.raises(DraftmeshError, match=cause):
        run(flag)
    assert not server.seen


def test_a_plot_without_matplotlib_is_refused_before_any_request(server, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(DraftmeshError, match="needs matplotlib"):
        run("--plot=plot.png")
    assert not server.seen


def test_arrivals_are_a_poisson_process_that_the_seed_repeats():
    times = arrivals(5000, 4, seed=1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.25] * 2, rel=0.05)
    assert times == arrivals(5000, 4, seed=1) != arrivals(5000, 4, seed=2)


def test_as_many_streams_run_as_were_asked_for():
    together = threading.Barrier(3, timeout=30)

    def send(index):
        together.wait()
        return threading.get_ident()

    threads = dict(drive(send, [0] * 9, 3))
    assert (sorted(threads), len(set(threads.values()))) == (list(range(9)), 3)


def test_acceptance_is_summed_by_source_depth_and_category():
    def measured(**counts):
        usage = Usage(completion_tokens=5, speculation=counts, decode_timings={})
        return Measurement(sent=0, first=1, last=3, usage=usage)

    model = {"drafted_by_source": {"model": 4}, "accepted_by_source": {"model": 2}}
    deep = measured(steps=3, steps_by_depth=[2, 2], accepted_by_depth=[1, 1], **model)
    late = measured(steps=5, steps_by_depth=[2], accepted_by_depth=[0], late_drafts=2)
    figures = make_report([deep, late, deep], ["qa", "", "qa"]).to_json()
    assert figures["late_drafts"] == 2
    assert figures["by_source"] == {"model": {"drafted": 8, "accepted": 4, "acceptance": 0.5}}
    assert [(r["steps"], r["accepted"]) for r in figures["by_depth"].values()] == [(6, 2), (4, 2)]
    by_category = {name: row["tokens_per_step"] for name, row in figures["by_category"].items()}
    assert by_category == {"qa": 2, "(none)": 1}


def test_mt_benchs_categories_are_one_sub_task_only_in_spec_bench(tmp_path):
    def read(*names):
        path = tmp_path / "prompts.json"
        path.write_text(json.dumps([{"turns": ["Hi"], "category": name} for name in names]))
        return [prompt.category for prompt in read_prompts(path)]

    others = ["translation", "summarization", "qa", "math_reasoning", "rag"]
    assert read("stem", "math", *others) == ["mt_bench", "mt_bench", *others]
    assert read("stem", "qa", None, 0) == ["stem", "qa", "", "0"]
