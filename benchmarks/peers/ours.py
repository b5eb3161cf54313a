"""A mesh, as a client sees it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families
from turns import Run, Setting

from draftmesh import Client
from draftmesh.runtime.options import ServeOptions
from draftmesh.tools.bench.measure import measure
from draftmesh.tools.launcher import LocalMesh

DRAFTED, PLAIN = "ours, drafted", "ours, plain"
PAIR: dict[str, dict[str, Any]] = {DRAFTED: {}, PLAIN: {"draft_tokens": 0}}


class Mesh:
    def __init__(self, client: Client, url: str) -> None:
        self.client, self._url = client, url

    def setting(self, **options: Any) -> Setting:
        """Greedy, unless the options say otherwise."""
        options = {"temperature": 0} | options

        def answer(prompt: list[int], max_tokens: int) -> Run:
            before = self._round_seconds()
            measured = measure(self.client, prompt, max_tokens=max_tokens, **options)
            return Run(
                tokens=measured.token_ids,
                first_seconds=measured.first - measured.sent,
                decoded=len(measured.token_ids) - 1,
                decode_seconds=measured.last - measured.first,
                steps=measured.usage.speculation.steps - 1,
                round_seconds={k: v - before[k] for k, v in self._round_seconds().items()},
            )

        return answer

    def pair(self, **options: Any) -> dict[str, Setting]:
        """The drafted one is first, so it meets the prompt uncached, as a user's request does."""
        return {name: self.setting(**options, **own) for name, own in PAIR.items()}

    def _round_seconds(self) -> defaultdict[str, float]:
        """The gateway's totals: for each stage, for the whole "round", and the "count" of them."""
        with build_opener(ProxyHandler({})).open(f"{self._url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        names = {"draftmesh_round_seconds_sum": "round", "draftmesh_round_seconds_count": "count"}
        totals = defaultdict[str, float](float)
        for sample in (sample for family in families for sample in family.samples):
            if sample.name == "draftmesh_stage_seconds_sum":
                totals[sample.labels["stage"]] += sample.value
            elif sample.name in names:
                totals[names[sample.name]] += sample.value
        return totals


@contextmanager
def start_mesh(**options: Any) -> Iterator[Mesh]:
    """Takes the fields of `ServeOptions`."""
    with LocalMesh(ServeOptions(port=0, http_port=0, **options)) as local, local.client() as client:
        warm_up = client.tokenize("Count to twenty: one, two, three,")
        measure(client, warm_up, max_tokens=32, temperature=0, ignore_eos=True)
        yield Mesh(client, local.url)
