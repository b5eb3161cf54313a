import time
from dataclasses import dataclass, field
from typing import Any

from draftmesh.client import Client, Prompt
from draftmesh.v1.common_pb2 import Timings
from draftmesh.v1.gateway_pb2 import GenerateResponse, Usage


@dataclass
class Measurement:
    """One request's times, in seconds on `time.perf_counter()`'s clock.

    `usage` lacks the parts that the server did not report.
    """

    sent: float = field(default_factory=time.perf_counter)
    first: float = 0
    last: float = 0
    token_ids: list[int] = field(default_factory=list)
    text: str = ""  # of a completion over HTTP
    usage: Usage = field(default_factory=Usage)

    def record(self, response: GenerateResponse) -> None:
        self.last = time.perf_counter()
        self.first = self.first or self.last
        self.token_ids += response.token_ids
        self.usage = response.usage


def measure(client: Client, prompt: Prompt, **sampling: Any) -> Measurement:
    measurement = Measurement()
    for response in client.generate(prompt, **sampling):
        measurement.record(response)
    return measurement


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    ranked = sorted(seconds)
    return {f"{name}_p{p}": 1000 * ranked[len(ranked) * p // 100] for p in (50, 95) if ranked}


def summarize(measurements: list[Measurement]) -> dict[str, float]:
    """Decoding starts after a request's first token, which belongs to its prompt's pass.

    A figure is left out unless every request reported what it needs.
    """
    usages = [m.usage for m in measurements]
    elapsed = max(m.last for m in measurements) - min(m.sent for m in measurements)
    summary = {
        "requests": len(usages),
        "requests_per_s": _ratio(len(usages), elapsed),
        **_percentiles("request_ms", [m.last - m.sent for m in measurements]),
        **_percentiles("first_token_ms", [m.first - m.sent for m in measurements]),
    }
    if all(usage.prompt_tokens for usage in usages):
        summary["prompt_tokens"] = sum(usage.prompt_tokens for usage in usages)
    if not all(usage.ByteSize() for usage in usages):
        return summary

    completion_tokens = sum(usage.completion_tokens for usage in usages)
    decoded = sum(max(0, usage.completion_tokens - 1) for usage in usages)
    decode_seconds = sum(m.last - m.first for m in measurements)
    each = [
        (m.last - m.first) / n for m in measurements if (n := m.usage.completion_tokens - 1) > 0
    ]
    summary |= {
        "completion_tokens": completion_tokens,
        "ms_per_token": _ratio(1000 * decode_seconds, decoded),
        **_percentiles("ms_per_token", each),
        "decode_tokens_per_s": _ratio(decoded, decode_seconds),
        "total_tokens_per_s": _ratio(completion_tokens, elapsed),
    }
    steps = sum(usage.speculation.steps - 1 for usage in usages)
    if all(usage.HasField("speculation") for usage in usages):
        summary["tokens_per_step"] = _ratio(decoded, steps) or 1.0
        summary["acceptance"] = _ratio(
            sum(usage.speculation.accepted for usage in usages),
            sum(usage.speculation.drafted for usage in usages),
        )
    if all(usage.HasField("decode_timings") for usage in usages):  # a mesh, over gRPC
        summary["late_drafts"] = sum(usage.speculation.late_drafts for usage in usages)
        for stage in Timings.DESCRIPTOR.fields_by_name:
            total_ns = sum(getattr(usage.decode_timings, stage) for usage in usages)
            summary[f"{stage.removesuffix('_ns')}_ms_per_step"] = _ratio(total_ns / 1e6, steps)
    return summary
