"""Each service defines its own metrics with these. docs/observability.md lists them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# Not the default registry, which belongs to any application that imports draftmesh.
REGISTRY = prometheus.CollectorRegistry()
prometheus.ProcessCollector(registry=REGISTRY)
SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_LONG_SECONDS = (*SECONDS, 5, 10, 25, 50, 100)
Reading = Callable[[], Mapping[tuple[str, ...], float]]  # by the labels' values


def counter(name: str, help: str, *labels: str) -> prometheus.Counter:
    return prometheus.Counter(name, help, labels, registry=REGISTRY)


def counters(name: str, help: str, label: str, values: str) -> dict[str, prometheus.Counter]:
    """One for each word of `values`. They exist from the start, so a rate sees the first count."""
    family = counter(name, help, label)
    return {value: family.labels(value) for value in values.split()}


def histogram(
    name: str, help: str, *labels: str, buckets: Sequence[float] = _LONG_SECONDS
) -> prometheus.Histogram:
    return prometheus.Histogram(name, help, labels, buckets=buckets, registry=REGISTRY)


def watch(name: str, help: str, labels: Sequence[str], read: Reading) -> Collector:
    """Registers a metric whose values `read` returns at scrape time, on another thread."""
    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily

    class Watched(Collector):
        def collect(self) -> Iterator[Metric]:
            metric = family(name, help, labels=labels)
            for values, number in read().items():
                metric.add_metric(values, number)
            yield metric

    REGISTRY.register(collector := Watched())
    return collector


REQUEST_STAGES = histogram(
    "draftmesh_request_stage_seconds", "The stages before an answer's first round.", "stage"
)
