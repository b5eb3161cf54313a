"""What tracing a request costs: each prompt is sent twice, and its traceparent samples it once.
One mesh serves both, because two differ by more than the cost."""

import os
import statistics
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import draftmesh
from benchmarks.shared.arguments import SMALL_MODEL
from benchmarks.shared.servers import HOST, tokenized
from benchmarks.shared.tables import show_figures
from benchmarks.shared.turns import alternating, asking, lead, rate, together
from draftmesh.tools.bench.prompts import read_prompts

batches = []


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        batches.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()


def add_arguments(parser):
    parser.add_prompts(120)
    parser.add("--model", SMALL_MODEL)


def ask(client, sampled, prompt, max_tokens):
    parent = f"00-{os.urandom(16).hex()}-00f067aa0ba902b7-0{sampled:d}"
    return asking(client, ignore_eos=True, metadata=[("traceparent", parent)])(prompt, max_tokens)


def run(options):
    collector = ThreadingHTTPServer((HOST, 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{HOST}:{collector.server_port}"
    # Not the default of 5 s, at which half of the exports would fall into untraced requests.
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "500"
    with draftmesh.serve(options.model, enable_prefix_caching=False) as client:
        prompts = tokenized(client, read_prompts(options.prompts)[: options.count])
        # Batches of one, so that the prompt's time counts too.
        settings = {
            n: together(partial(ask, client, n == "traced")) for n in ("traced", "untraced")
        }
        on, off = alternating(settings, [[prompt[-128:]] for prompt in prompts], 96).values()
    requests = map(ExportTraceServiceRequest.FromString, batches)
    spans = sum(len(s.spans) for r in requests for g in r.resource_spans for s in g.scope_spans)
    costs = [1 - lead([one], [other]) for one, other in zip(on, off, strict=True)]
    figures = {
        "traced, tokens/s": rate(on),
        "untraced, tokens/s": rate(off),
        "cost, %": 100 * (1 - lead(on, off)),
        "its standard error": 100 * statistics.stdev(costs) / len(costs) ** 0.5,
        "spans a request": spans / len(costs),
    }
    show_figures("Tracing", figures)
