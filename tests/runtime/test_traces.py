import json
import secrets
import socket
import subprocess
import sys
from collections import Counter

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.telemetry import export
from draftmesh.runtime.telemetry.traces import MAX_ROUND_SPANS
from support.commands import run
from support.jaeger import start_jaeger
from support.meshes import eventually, start_mesh

PROMPT = "the zebra that verifies " * 6
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def jaeger():
    with start_jaeger() as jaeger:
        yield jaeger


def traceparent(trace_id, sampled=True):
    return f"00-{trace_id}-{PARENT}-0{sampled:d}"


def test_a_request_is_one_trace_across_all_services(target, draft, jaeger, monkeypatch, capfd):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{jaeger.grpc}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    flags = [f"--drafter=model:{draft}", "--draft-tokens=2", "--draft-timeout=none", "--prefill=1"]
    flags += ["--max-num-batched-tokens=32", "--log-level=info", "--log-format=json"]
    native, http, unsampled = (secrets.token_hex(16) for _ in range(3))
    with start_mesh(target, *flags, "--served-model-name=tiny") as mesh:
        mesh.ask("Hi", metadata=[("traceparent", traceparent(unsampled, sampled=False))])
        mesh.ask("Hi", max_tokens=1, metadata=[("traceparent", "nonsense")])
        completion = mesh.openai().completions.create(
            model="", prompt="Hi", extra_headers={"traceparent": traceparent(http)}
        )
        options = {"max_tokens": 100, "ignore_eos": True, "seed": 1, "cache_salt": "pepper"}
        answer = mesh.ask(PROMPT, **options, metadata=[("traceparent", traceparent(native))])
        eventually(lambda: sum("draftmesh.rounds" in s["tags"] for s in jaeger.spans(native)) == 2)
        eventually(
            lambda: any(
                s["service"] == "draftmesh-gateway" and len(s["tags"]) > 9
                for s in jaeger.spans(native)
            )
        )
    spans, speculation = jaeger.spans(native), answer.speculation

    chunks = -(-answer.usage.prompt_tokens // 32)
    assert Counter(
        (s["service"].removeprefix("draftmesh-"), s["operationName"]) for s in spans
    ) == {
        ("gateway", "text_completion tiny"): 1,
        ("gateway", "tokenize"): 1,
        ("verifier", "queue"): 2,
        ("verifier", "prefill"): chunks + 1,
        ("verifier", "verify"): MAX_ROUND_SPANS + 1,
        ("drafter", "draft"): MAX_ROUND_SPANS + 1,
        ("kvcache", "cache lookup"): 3,
        ("kvcache", "transfer"): 1,
    }
    [top] = [span for span in spans if span["references"][0]["spanID"] == PARENT]
    assert {span["references"][0]["spanID"] for span in spans} == {PARENT, top["spanID"]}
    expected = {
        "gen_ai.request.model": "tiny",
        "gen_ai.usage.input_tokens": answer.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": 100,
        "draftmesh.drafted": speculation.drafted,
        "draftmesh.accepted": speculation.accepted,
        "draftmesh.cached_tokens": 0,
    }
    assert {name: top["tags"][name] for name in expected} == {
        k: str(v) for k, v in expected.items()
    }
    verifying = [span["tags"] for span in spans if span["service"] == "draftmesh-verifier"]
    assert (
        sum(int(tags.get("draftmesh.accepted", 0)) for tags in verifying)
        == speculation.accepted
        > 0
    )
    assert all(top["startTime"] <= span["startTime"] + 1000 for span in spans)
    assert jaeger.spans(http) and not jaeger.spans(unsampled)

    log = capfd.readouterr().err
    lines = [line for line in map(json.loads, log.splitlines()) if line.get("trace_id") == http]
    assert {(line["service"], f"cmpl-{line['request_id']}") for line in lines} == {
        ("gateway", completion.id),
        ("verifier", completion.id),
    }
    for secret in ("zebra", "pepper", json.dumps(answer.text)[1:40]):
        assert secret not in log + json.dumps(spans)


def test_spans_go_over_http_too_and_are_sent_before_an_exit(target, jaeger, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{jaeger.http}")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")

    def all_arrive():
        """A busy machine can miss the half second that an exit waits."""
        assert run("generate", "Hi", f"--model={target}", "--max-tokens=4").returncode == 0
        services = set(jaeger.get("services")["data"] or ())
        return {"shop-gateway", "shop-verifier", "shop-kvcache"} <= services

    eventually(all_arrive, seconds=120)


def test_a_collector_that_never_answers_holds_nothing_up(target, monkeypatch):
    """Its exports outlast the test's own limit, and the queue of spans overflows."""
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        settings = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        settings |= {"EXPORTER_OTLP_TIMEOUT": "100000", "BSP_SCHEDULE_DELAY": "1"}
        settings |= {"BSP_MAX_QUEUE_SIZE": "4", "BSP_MAX_EXPORT_BATCH_SIZE": "2"}
        for name, value in settings.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        result = run("generate", "Hi", f"--model={target}", "--temperature=0", "--max-tokens=12")
    assert result.returncode == 0 and result.stderr.startswith("12 tokens")


def test_when_off_the_sdk_is_not_even_imported():
    program = "import sys, gateway.main, drafter_svc.main, kvcache_svc.main"
    program += ", draftmesh.tools.cli.main as m"
    program += "; m.export.start('gateway'); print(any('opentelemetry' in n for n in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("settings", "protocol"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector:4317/"}, "grpc"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://collector:4318/v1/traces"}, "http/protobuf"),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, "grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "TRACES_EXPORTER": "none"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "SDK_DISABLED": "TRUE"}, None),
    ],
)
def test_the_standard_variables_choose_the_protocol(monkeypatch, settings, protocol):
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert export.protocol() == protocol


def test_an_exporter_that_we_lack_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(DraftmeshError, match="expected otlp or none"):
        export.protocol()
