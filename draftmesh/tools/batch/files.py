"""The input and output files. The output is also the record of what has been answered."""

import fcntl
import json
import re
import secrets
from collections.abc import Collection, Iterator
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
            cause = f"it is not JSON ({error.msg})" if hasattr(error, "msg") else error
            raise DraftmeshError(f"{path}, line {number}, is no batch request: {cause}") from None
    if not requests:
        raise DraftmeshError(f"{path} has no requests; give one on each line")
    return requests


class Results:
    def __init__(self, file: BinaryIO, custom_ids: Collection[str]) -> None:
        """Reads what an earlier run wrote, and drops a last line that it left unfinished."""
        self.statuses: dict[str, int] = {}  # by custom_id
        self._file = file
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                file.truncate(file.tell() - len(line))
                break
            try:
                result = json.loads(line)
                if result["custom_id"] not in custom_ids or not line.endswith(b"\n"):
                    raise KeyError
                self.statuses[result["custom_id"]] = result["response"]["status_code"]
            except (ValueError, LookupError, TypeError):
                raise DraftmeshError(
                    f"{file.name}, line {number}, is no result of this batch; "
                    "give another --output-file"
                ) from None

    def add(self, custom_id: str, status: int, request_id: str, body: object) -> None:
        result = {
            "id": _ID_PREFIX + secrets.token_hex(12),
            "custom_id": custom_id,
            "response": {"status_code": status, "request_id": request_id, "body": body},
            "error": None,
        }
        try:
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise _unwritable(self._file.name, error) from None
        self.statuses[custom_id] = status


@contextmanager
def open_results(path: Path, custom_ids: Collection[str]) -> Iterator[Results]:
    with ExitStack() as stack:
        try:
            file = path.open("a+b")
            stack.callback(file.raw.close)  # closing the buffer would try a failed write again
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DraftmeshError(f"another run is writing {path}; wait for it") from None
        except OSError as error:
            raise _unwritable(path, error) from None
        yield Results(file, custom_ids)


def _unwritable(path: object, error: OSError) -> DraftmeshError:
    cause = error.strerror or "it is not a plain file"
    return DraftmeshError(f"cannot write {path} ({cause}); check the path and the disk")
