"""Under `serve`, all services' metrics as one page, told apart by the label `service`."""

import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from draftmesh.runtime.telemetry.admin import SOCKET_SUFFIX
from draftmesh.runtime.telemetry.metrics import REGISTRY

_TIMEOUT_SECONDS = 2


def _fetch(path: Path) -> str:
    """Empty if the service does not answer."""
    connection = HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        try:
            connection.sock.settimeout(_TIMEOUT_SECONDS)
            connection.sock.connect(str(path))
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()
        except (OSError, HTTPException):
            return ""


class _Mesh(Collector):
    def __init__(self, run_dir: str) -> None:
        self._sockets = sorted(Path(run_dir).glob(f"*{SOCKET_SUFFIX}"))

    def collect(self) -> Iterable[Metric]:
        up = GaugeMetricFamily("draftmesh_up", "1 if the service answered.", labels=["service"])
        families: dict[str, Metric] = {up.name: up}
        with ThreadPoolExecutor(len(self._sockets) or 1) as threads:
            for path, page in zip(self._sockets, threads.map(_fetch, self._sockets), strict=True):
                up.add_metric([path.stem], bool(page))
                for family in text_string_to_metric_families(page):
                    for sample in family.samples:
                        sample.labels["service"] = path.stem
                    if families.setdefault(family.name, family) is not family:
                        families[family.name].samples += family.samples
        return families.values()


def scrape(run_dir: str | None) -> bytes:
    return generate_latest(_Mesh(run_dir) if run_dir else REGISTRY)
