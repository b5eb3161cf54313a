import io
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tqdm import tqdm

from draftmesh.client import DEFAULT_TARGET
from draftmesh.config.drafters import LOOKUPS
from draftmesh.config.flags import REQUIRED, flag, narrow
from draftmesh.config.options import ServeOptions
from draftmesh.config.values import File, api_url, between, spelt
from draftmesh.errors import DraftmeshError, printable
from draftmesh.tools.batch.files import read_requests
from draftmesh.tools.bench.http_client import open_client
from draftmesh.tools.bench.load import drive
from draftmesh.tools.cli.asking import TargetOptions
from draftmesh.tools.launcher import LocalMesh
from draftmesh.tools.verify.log import Exchange, read_log
from draftmesh.tools.verify.replay import Mismatch, Replayer

_DIFFERS = 1  # the exit status


def _is_url(target: str) -> bool:
    return target.lower().startswith(("http:", "https:"))


def _target(text: str) -> str:
    return api_url(text) if _is_url(text) else text


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(TargetOptions):
    file: File = flag(REQUIRED, "a request and its response on each line", positional=True)
    requests: File | None = flag(None, "run-batch's input, if FILE is its output")
    target: Annotated[str, spelt("TARGET", "HOST:PORT or a URL", _target)] | None = flag(
        None, f"or use this running mesh, as HOST:PORT or a URL (default: {DEFAULT_TARGET})"
    )
    concurrency: Annotated[int, between(1, 4096)] = flag(
        1, "lines to check at a time; more suit short answers"
    )


@contextmanager
def _base_url(options: VerifyOptions) -> Iterator[str]:
    if options.starts_mesh:
        # The log is the draft, so the default's copy of the model would only take memory and time.
        drafter = options.drafter or LOOKUPS
        with LocalMesh(narrow(options, ServeOptions, drafter=drafter)) as mesh:
            yield f"{mesh.url}/v1"
        return
    options.refuse_mesh_flags(but=["failover_timeout"])
    target = options.target or DEFAULT_TARGET
    if _is_url(target):
        yield target
        return
    if target.startswith("unix:"):
        raise DraftmeshError("a socket has no HTTP API; give the mesh's URL as --target")
    with options.target_client() as client:
        port = client.model_info().http_port
    scheme = "https" if options.tls or options.ssl_ca_certs else "http"
    host = target.rpartition(":")[0].removeprefix("dns:").lstrip("/")
    yield f"{scheme}://{host}:{port}/v1"


def _check(replayer: Replayer, exchange: Exchange) -> int | Mismatch:
    try:
        return replayer.check(exchange)
    except Mismatch as mismatch:
        return mismatch


def run(options: VerifyOptions) -> None:
    batch = read_requests(Path(options.requests)) if options.requests else None
    exchanges, errors = read_log(Path(options.file), batch)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack an answer's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    tokens = differing = 0
    with (
        open_client(next(iter(options.api_key), None), options.ssl_ca_certs) as client,
        _base_url(options) as url,
    ):
        replayer, started = Replayer(client, url, options.failover_timeout), time.monotonic()
        results = drive(
            lambda index: _check(replayer, exchanges[index]),
            [0] * len(exchanges),
            options.concurrency,
        )
        for index, result in tqdm(results, total=len(exchanges), unit="line", disable=None):
            if isinstance(result, Mismatch):
                differing += 1
                tqdm.write(printable(f"line {exchanges[index].line}: {result}"))
            else:
                tokens += result
        seconds = time.monotonic() - started
    skipped = f"; {errors} more had only an error, and were skipped" if errors else ""
    print(
        f"{len(exchanges) - differing} of {len(exchanges)} responses are the mesh's "
        f"({tokens} tokens, {seconds:.1f} s){skipped}"
    )
    if differing:
        sys.exit(_DIFFERS)
