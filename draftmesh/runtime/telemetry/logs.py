import json
import logging
from datetime import UTC, datetime

from draftmesh.errors import one_line
from draftmesh.runtime.telemetry import status
from draftmesh.runtime.telemetry.traces import trace_id

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def about(request_id: str, traceparent: str, **fields: object) -> dict[str, object]:
    """The `extra` of a line about a request."""
    ids = {"request_id": request_id, "trace_id": trace_id(traceparent)}
    return {name: value for name, value in ids.items() if value} | fields


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "service": self._service,
            "level": record.levelname,
            "message": record.getMessage(),
        }
        fields = {name: value for name, value in vars(record).items() if name not in _BUILT_IN}
        stack = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps(head | fields | stack, default=str)
        if record.name == status.log.name:
            return f"draftmesh: {one_line(head['message'])}"
        line = one_line(" ".join([*head.values(), *(f"{k}={v}" for k, v in fields.items())]))
        return "\n".join([line, *stack.values()])


def start(service: str, level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, log_format == "json"))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    status.log.setLevel(logging.INFO)
    for library in ("httpx", "httpx2", "uvicorn") if level == "info" else ():
        logging.getLogger(library).setLevel(logging.WARNING)
