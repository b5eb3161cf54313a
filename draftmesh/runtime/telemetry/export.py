"""Sends spans to a collector, if the standard OTEL_* variables name one."""

import logging
import os
import threading
from importlib.metadata import version

from draftmesh.errors import DraftmeshError
from draftmesh.runtime import process
from draftmesh.runtime.telemetry import traces

_FLUSH_SECONDS = 0.5  # all that a dead collector can add to an exit


def _setting(name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, names)), "").strip()


def protocol() -> str | None:
    """None if tracing is off."""
    endpoint = _setting("ENDPOINT")
    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter != "otlp":
        raise DraftmeshError(f"OTEL_TRACES_EXPORTER is {exporter!r}; expected otlp or none")
    by_port = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
    chosen = _setting("PROTOCOL") or by_port
    if chosen not in ("grpc", "http/protobuf"):
        raise DraftmeshError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL is {chosen!r}; expected grpc or http/protobuf"
        )
    return chosen


def start(service: str) -> None:
    if (chosen := protocol()) is None:
        return
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # or it warns at each retry
    # All services inherit OTEL_SERVICE_NAME, so it is used as a prefix.
    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'draftmesh'}-{service}"
    resource = Resource.create({"service.name": name, "service.version": version("draftmesh")})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = (over_grpc if chosen == "grpc" else over_http).OTLPSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    traces.tracer = provider.get_tracer("draftmesh")

    def flush() -> None:
        thread = threading.Thread(target=provider.force_flush, daemon=True)
        thread.start()
        thread.join(_FLUSH_SECONDS)

    process.exit_hooks.append(flush)
