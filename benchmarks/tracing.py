"""What tracing a request costs: each prompt is sent twice, and its traceparent samples it once.

One mesh serves both, because two differ by more than the cost. The collector only stores bytes.
"""

import argparse
import os
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from draftmesh.config.options import ServeOptions
from draftmesh.tools.bench.measure import measure
from draftmesh.tools.bench.prompts import read_prompts
from draftmesh.tools.launcher import LocalMesh

batches = []


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        batches.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--count", type=int, default=120)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    collector = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    options = ServeOptions(model=arguments.model, port=0, http_port=0, enable_prefix_caching=False)
    seconds, tokens = {"off": [], "on": []}, 0
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.server_port}"
    # Not the default of 5 s, at which half of the exports would fall into untraced requests.
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "500"
    with LocalMesh(options) as mesh, mesh.client() as client:
        request = {"temperature": 0, "max_tokens": 96, "ignore_eos": True}
        prompts = read_prompts(arguments.prompts)[: arguments.count]
        for index, start in enumerate([client.tokenize(p.messages)[-128:] for p in prompts]):
            for name in sorted(seconds, reverse=index % 2):
                parent = f"00-{os.urandom(16).hex()}-00f067aa0ba902b7-0{name == 'on':d}"
                run = measure(client, start, **request, metadata=[("traceparent", parent)])
                seconds[name].append(run.last - run.sent)
            tokens += len(run.token_ids)
    requests = map(ExportTraceServiceRequest.FromString, batches)
    spans = sum(len(s.spans) for r in requests for g in r.resource_spans for s in g.scope_spans)
    for name, times in seconds.items():
        print(f"tracing {name:<4}{tokens / sum(times):7.1f} tokens/s")
    costs = [1 - off / on for off, on in zip(seconds["off"], seconds["on"], strict=True)]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    print(
        f"it costs {1 - sum(seconds['off']) / sum(seconds['on']):.2%} (standard error {error:.2%}, "
        f"median {statistics.median(costs):.2%}), with {spans / len(costs):.0f} spans a request"
    )


if __name__ == "__main__":
    main()
