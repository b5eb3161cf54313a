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
from draftmesh.tools.batch.client import Server
from draftmesh.tools.batch.files import BatchRequest, Results, open_results, read_requests
from draftmesh.tools.bench.http_client import open_client
from draftmesh.tools.bench.load import drive
from draftmesh.tools.cli.asking import ClientOptions
from draftmesh.tools.launcher import LocalMesh


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ClientOptions):
    input_file: File = flag(REQUIRED, "a request on each line (also -i)")
    output_file: File = flag(REQUIRED, "for the results; a later run resumes it (also -o)")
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


def _note(text: str) -> None:
    print(f"draftmesh: {one_line(text)}", file=sys.stderr)


def _set_aside(results: Results) -> None:
    if count := results.set_aside():
        _note(f"moved {count} outdated results to {results.replaced_path}")


def _answer(
    requests: dict[str, BatchRequest], results: Results, server: Server, concurrency: int
) -> None:
    """Sends the requests that failed, or have no result for this text and this model."""
    results.current = {
        custom_id: result
        for custom_id, result in results.current.items()
        if custom_id in requests and result.fits(server.origin(requests[custom_id]))
    }
    _set_aside(results)
    done = {key for key, each in results.current.items() if each.status == 200 or server.error}
    left = [each for each in requests.values() if each.custom_id not in done]
    with tqdm(total=len(requests), initial=len(done), unit="request", disable=None) as bar:
        replies = drive(lambda index: server.answer(left[index]), [0] * len(left), concurrency)
        try:
            for index, reply in replies:
                results.add(left[index].custom_id, server.origin(left[index]), *reply)
                bar.update()
        except DraftmeshError as error:
            raise DraftmeshError(f"{error}; run the command again to resume") from None
    _set_aside(results)


def run(options: BatchOptions) -> None:
    _check(options)
    requests = read_requests(Path(options.input_file))
    concurrency = options.concurrency or 2 * options.max_num_seqs * options.verifiers
    with (
        open_results(Path(options.output_file), requests) as results,
        open_client(next(iter(options.api_key), None), options.ssl_ca_certs) as client,
        _base_url(options) as url,
    ):
        before, server = results.current.copy(), Server(client, url, options.failover_timeout)
        _answer(requests, results, server, concurrency)
    kept = [each for key, each in results.current.items() if each is before.get(key)]
    if unchecked := sum(bool(server.error) or "model" not in each.origin for each in kept):
        cause = server.error or "they do not name their request and model"
        _note(f"kept {unchecked} results that may be outdated: {cause}")
    failed = [each.status for each in results.current.values() if each.status != 200]
    summary = (
        f"{options.output_file} has {len(requests)} results "
        f"({len(kept)} from before), of which {len(failed)} failed"
    )
    if len(failed) == len(requests) or any(status >= 500 for status in failed):
        raise DraftmeshError(f"{summary}; mend the cause that they give, and run the command again")
    _note(summary)
