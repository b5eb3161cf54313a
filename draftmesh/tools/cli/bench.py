import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import grpc
from tqdm import tqdm

from draftmesh.config.flags import REQUIRED, flag, integer, number, typed_flags
from draftmesh.config.options import ServeOptions
from draftmesh.errors import DraftmeshError
from draftmesh.tools.bench import plot
from draftmesh.tools.bench.http_client import HttpClient, api_url
from draftmesh.tools.bench.load import arrivals, drive
from draftmesh.tools.bench.measure import Measurement, measure
from draftmesh.tools.bench.prompts import Conversation, read_prompts
from draftmesh.tools.bench.report import make_report
from draftmesh.tools.cli.asking import AskOptions, connect

Ask = Callable[[Conversation], Measurement]
_MAX_STREAMS = 4096
_FOR_ANY_SERVER = {"api_key", "draft_tokens", "log_format", "log_level", "served_model_name"}


def _rate(text: str) -> float:
    if not number(text) >= 0.001:
        raise ValueError("a number of requests a second, 0.001 or more")
    return number(text)


@dataclass(frozen=True, kw_only=True)
class BenchOptions(AskOptions):
    base_url: str | None = flag(None, "or use this server of OpenAI's API", api_url, "URL")
    prompts: str = flag(REQUIRED, "JSON Lines, or one prompt a line", metavar="FILE")
    count: int | None = flag(None, "use only the first prompts", integer(1))
    concurrency: int | None = flag(
        None, "most streams at a time (default: 1, or any with a rate)", integer(1, _MAX_STREAMS)
    )
    request_rate: float | None = flag(
        None, "requests a second, at random times that --seed repeats", _rate, "RATE"
    )
    max_tokens: int | None = flag(96, "most tokens an answer", integer(1))
    temperature: float | None = flag(0, "0 is greedy", number, "T")
    json: bool = flag(False, "print JSON instead of a table")
    plot: str | None = flag(None, "also draw the figures, as .png, .svg or .pdf", metavar="FILE")


@contextmanager
def _server(options: BenchOptions) -> Iterator[Ask]:
    if not options.base_url:
        with connect(options) as client:
            chat = not options.raw and client.model_info().has_chat_template
            settings = options.sampling() | {"model": options.adapter}
            yield lambda prompt: measure(client, prompt.to_send(chat), **settings)
        return
    for_mesh = {"target", "tls", *(field.name for field in fields(ServeOptions))} - _FOR_ANY_SERVER
    for name in sorted(for_mesh.intersection(typed_flags(options))):
        remedy = "name its model with --served-model-name" if name == "model" else "drop one"
        raise DraftmeshError(f"--{name.replace('_', '-')} does not go with --base-url; {remedy}")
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
