import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import grpc
from tqdm import tqdm

from draftmesh.config.flags import REQUIRED, flag
from draftmesh.config.values import ApiUrl, Count, File, between, spelt
from draftmesh.errors import DraftmeshError
from draftmesh.tools.bench import plot
from draftmesh.tools.bench.http_client import HttpClient
from draftmesh.tools.bench.load import arrivals, drive
from draftmesh.tools.bench.measure import Measurement, measure
from draftmesh.tools.bench.prompts import Conversation, read_prompts
from draftmesh.tools.bench.report import make_report
from draftmesh.tools.cli.asking import AskOptions, Temperature, connect

Ask = Callable[[Conversation], Measurement]
_MAX_STREAMS = 4096
Rate = Annotated[float, spelt("RATE", "requests a second, 0.001 or more", float, ge=0.001)]


@dataclass(frozen=True, kw_only=True)
class BenchOptions(AskOptions):
    base_url: ApiUrl | None = flag(None, "or use this server of OpenAI's API")
    prompts: File = flag(REQUIRED, "JSON Lines, or one prompt a line")
    count: Count | None = flag(None, "use only the first prompts")
    concurrency: Annotated[int, between(1, _MAX_STREAMS)] | None = flag(
        None, "most streams at a time (default: 1, or any with a rate)"
    )
    request_rate: Rate | None = flag(None, "requests a second, at random times that --seed repeats")
    max_tokens: Count | None = flag(96, "most tokens an answer")
    temperature: Temperature | None = flag(0, "0 is greedy, the default")
    json: bool = flag(False, "print JSON instead of a table")
    plot: File | None = flag(None, "also draw the figures, as .png, .svg or .pdf")


@contextmanager
def _server(options: BenchOptions) -> Iterator[Ask]:
    if not options.base_url:
        with connect(options) as client:
            chat = not options.raw and client.model_info(options.adapter or "").has_chat_template
            settings = options.sampling() | {"model": options.adapter}
            yield lambda prompt: measure(client, prompt.to_send(chat), **settings)
        return
    if unusable := options.mesh_flag({"draft_tokens", "served_model_name"}, also={"target", "tls"}):
        remedy = "name its model with --served-model-name" if unusable == "--model" else "drop one"
        raise DraftmeshError(f"{unusable} does not go with --base-url; {remedy}")
    server = HttpClient(options.base_url, next(iter(options.api_key), None), options.ssl_ca_certs)
    model = options.adapter or options.served_model_name or server.first_model()
    yield lambda prompt: server.measure(
        prompt.to_send(not options.raw), model, **options.sampling()
    )


def _measure_all(ask: Ask, prompts: list[Conversation], options: BenchOptions) -> list[Measurement]:
    def send(index: int) -> Measurement:
        try:
            return ask(prompts[index])
        except (DraftmeshError, grpc.RpcError) as error:
            cause = error.details() if isinstance(error, grpc.RpcError) else error
            raise DraftmeshError(f"prompt {index + 1} failed: {cause}") from None

    times = arrivals(len(prompts), options.request_rate, options.seed or 0)
    streams = options.concurrency or (_MAX_STREAMS if options.request_rate else 1)
    ended = dict(
        iter(tqdm(drive(send, times, streams), total=len(times), unit="prompt", disable=None))
    )
    return [ended[index] for index in range(len(prompts))]


def run(options: BenchOptions) -> None:
    prompts = read_prompts(Path(options.prompts))[: options.count]
    if options.plot is not None:
        plot.require_plottable(Path(options.plot))
    with _server(options) as ask:
        measurements = _measure_all(ask, prompts, options)
    report = make_report(measurements, [prompt.category for prompt in prompts])
    print(json.dumps(report.to_json(), indent=2) if options.json else report.to_text())
    if options.plot:
        plot.draw(plot.charts_of(report), Path(options.plot))
