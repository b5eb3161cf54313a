import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tqdm import tqdm

from draftmesh.config.flags import REQUIRED, flag, narrow
from draftmesh.config.options import ServeOptions
from draftmesh.config.values import ApiUrl, File, between
from draftmesh.errors import DraftmeshError, one_line
from draftmesh.tools.batch.client import send
from draftmesh.tools.batch.files import BatchRequest, Results, open_results, read_requests
from draftmesh.tools.bench.http_client import open_client
from draftmesh.tools.bench.load import drive
from draftmesh.tools.cli.asking import ClientOptions
from draftmesh.tools.launcher import LocalMesh


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ClientOptions):
    input_file: File = flag(REQUIRED, "a request on each line (also -i)")
    output_file: File = flag(REQUIRED, "results are added here, and those in it are kept (also -o)")
    base_url: ApiUrl | None = flag(None, "or use this server of OpenAI's API")
    concurrency: Annotated[int, between(1, 4096)] | None = flag(
        None, "most requests at a time (default: twice --max-num-seqs)"
    )


def _check(options: BatchOptions) -> None:
    if not (options.model or options.base_url):
        raise DraftmeshError("give --model to start a mesh, or --base-url to use a running one")
    if options.base_url and (unusable := options.mesh_flag(but=["failover_timeout"])):
        raise DraftmeshError(f"{unusable} does not go with --base-url; drop one")


@contextmanager
def _base_url(options: BatchOptions) -> Iterator[str]:
    if options.base_url:
        yield options.base_url
    else:
        with LocalMesh(narrow(options, ServeOptions)) as mesh:
            yield f"{mesh.url}/v1"


def _answer(requests: list[BatchRequest], results: Results, options: BatchOptions) -> None:
    key, done = next(iter(options.api_key), None), len(results.statuses)
    concurrency = options.concurrency or 2 * options.max_num_seqs * options.verifiers
    with (
        open_client(key, options.ssl_ca_certs) as client,
        _base_url(options) as url,
        tqdm(total=done + len(requests), initial=done, unit="request", disable=None) as bar,
    ):
        replies = drive(
            lambda index: send(client, url, options.failover_timeout, requests[index]),
            [0] * len(requests),
            concurrency,
        )
        try:
            for index, reply in replies:
                results.add(requests[index].custom_id, *reply)
                bar.update()
        except DraftmeshError as error:
            raise DraftmeshError(f"{error}; run the command again to resume") from None


def run(options: BatchOptions) -> None:
    _check(options)
    requests = read_requests(Path(options.input_file))
    with open_results(Path(options.output_file), requests) as results:
        kept = len(results.statuses)
        if left := [each for each in requests.values() if each.custom_id not in results.statuses]:
            _answer(left, results, options)
    failed = sum(status != 200 for status in results.statuses.values())
    print(
        f"draftmesh: {one_line(options.output_file)} has {len(requests)} results "
        f"({kept} from before), of which {failed} failed",
        file=sys.stderr,
    )
