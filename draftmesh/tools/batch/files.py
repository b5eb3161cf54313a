"""The input and output files. The output is also the record of what has been answered."""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import read_text

_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


@dataclass(frozen=True)
class BatchRequest:
    custom_id: str
    route: str  # after /v1
    body: dict[str, Any]

    def digest(self) -> str:
        """The order of a body's own fields means nothing, but that of a schema's does."""
        text = json.dumps([self.route, sorted(self.body.items())])
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _request(line: str) -> BatchRequest:
    match json.loads(line):
        case {"custom_id": str(custom_id), "url": str(url), "body": dict(body), **rest}:
            if rest.get("method", "POST") != "POST" or not re.fullmatch(r"/v1(/[a-z_]+)+", url):
                raise ValueError("it must be a POST to a url such as /v1/chat/completions")
            return BatchRequest(custom_id, url.removeprefix("/v1"), body)
    raise ValueError("it must have a custom_id, a url and a body")


def read_requests(path: Path) -> dict[str, BatchRequest]:
    """By custom_id."""
    requests: dict[str, BatchRequest] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                request = _request(line)
                if requests.setdefault(request.custom_id, request) is not request:
                    raise ValueError("an earlier line has its custom_id")
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON on one line ({error.msg})" if hasattr(error, "msg") else error
            raise DraftmeshError(f"{path}, line {number}, is no batch request: {cause}") from None
    if not requests:
        raise DraftmeshError(f"{path} has no requests; give one on each line")
    return requests


@dataclass(frozen=True)
class Result:
    """What we remember of a line of the output. A line from version 0.1 has no origin."""

    line_hash: int
    status: int
    refusal: object  # the body, unless the status is 200
    origin: dict[str, str]  # the request's digest, and the model that answered it

    def fits(self, origin: dict[str, str]) -> bool:
        """As far as both sides know."""
        return all(self.origin.get(name, value) == value for name, value in origin.items())


class Results:
    def __init__(self, path: Path, custom_ids: Collection[str], stack: ExitStack) -> None:
        """Reads what an earlier run wrote, and drops a last line that it left unfinished."""
        self.current: dict[str, Result] = {}  # by custom_id; of two lines the later counts
        self.replaced_path = Path(f"{path}.replaced")
        self._path, self._stack = path.resolve(), stack
        self._file = file = self._lock(path)
        file.seek(0)
        end = 0
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                break
            end += len(line)
            try:
                if line.strip():
                    self._remember(line)
            except (ValueError, LookupError, TypeError):
                raise _foreign(path, number) from None
        if self.current and self.current.keys().isdisjoint(custom_ids):
            raise _foreign(path, 1)
        if end < file.tell():
            file.truncate(end)

    def add(
        self, custom_id: str, origin: dict[str, str], status: int, request_id: str, body: object
    ) -> None:
        if (earlier := self.current.get(custom_id)) and earlier.refusal == body:
            return  # refused again, for the same reason
        result = {
            "id": _ID_PREFIX + secrets.token_hex(12),
            "custom_id": custom_id,
            "response": {"status_code": status, "request_id": request_id, "body": body},
            "error": None,
            "draftmesh": origin,
        }
        line = json.dumps(result).encode() + b"\n"
        with _writing(self._path):
            self._file.write(line)
            self._file.flush()
        self._remember(line)

    def set_aside(self) -> int:
        """Moves every line that is not current to `replaced_path`, and counts them."""
        wanted = {result.line_hash for result in self.current.values()}
        self._file.seek(0)
        if not (old := [line for line in self._file if line.strip() and hash(line) not in wanted]):
            return 0
        self._file.seek(0)
        partial = Path(f"{self._path}.partial")
        with _writing(self._path):
            self._append(self.replaced_path, old).close()
            partial.unlink(missing_ok=True)
            self._file = self._append(partial, (x for x in self._file if hash(x) in wanted))
            partial.replace(self._path)
        return len(old)

    def _remember(self, line: bytes) -> None:
        result = json.loads(line)
        if not line.endswith(b"\n"):  # the next result would be joined to it
            raise ValueError
        status, body = result["response"]["status_code"], result["response"]["body"]
        refusal, origin = None if status == 200 else body, dict(result.get("draftmesh", {}))
        self.current[result["custom_id"]] = Result(hash(line), status, refusal, origin)

    def _append(self, path: Path, lines: Iterable[bytes]) -> BinaryIO:
        file = self._lock(path)
        shutil.copymode(self._path, path)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
        return file

    def _lock(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        self._stack.callback(file.raw.close)  # closing the buffer would try a failed write again
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file


@contextmanager
def open_results(path: Path, custom_ids: Collection[str]) -> Iterator[Results]:
    with ExitStack() as stack:
        with _writing(path):
            results = Results(path, custom_ids, stack)
        yield results


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise DraftmeshError(f"another run is writing {path}; wait for it") from None
    except OSError as error:
        cause = error.strerror or "it is not a plain file"
        raise DraftmeshError(
            f"cannot write {error.filename or path} ({cause}); check the path and the disk"
        ) from None


def _foreign(path: Path, number: int) -> DraftmeshError:
    return DraftmeshError(
        f"{path}, line {number}, is no result of this batch; give another --output-file"
    )
