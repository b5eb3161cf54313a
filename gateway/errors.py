from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import grpc


class RequestError(Exception):
    """Ends one request. Each frontend reports it in its own terms."""

    code = grpc.StatusCode.INTERNAL
    http_status = 500
    retry_seconds: int | None = None  # a hint, if trying again may help
    reason: str | None = None  # OpenAI's error code, which clients act on

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequest(RequestError):
    code = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 400


class ContextLengthExceeded(InvalidRequest):
    reason = "context_length_exceeded"


class TooLarge(InvalidRequest):
    http_status = 413


class NotFound(InvalidRequest):
    http_status = 404


class UnknownModel(NotFound):
    reason = "model_not_found"


class UnknownResponse(NotFound):
    reason = "previous_response_not_found"


class Unauthenticated(RequestError):
    code = grpc.StatusCode.UNAUTHENTICATED
    http_status = 401
    reason = "invalid_api_key"


class ForeignSite(Unauthenticated):
    http_status = 403
    reason = "origin_not_allowed"


class Forbidden(Unauthenticated):
    http_status = 403
    reason = "admin_key_required"


class SlowClient(RequestError):
    code = grpc.StatusCode.DEADLINE_EXCEEDED
    http_status = 408


class OutOfTime(RequestError):
    """A preparer has died, or has too little CPU time for its task. A quick one's starts again."""


class Overloaded(RequestError):
    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 429
    reason = "rate_limit_exceeded"
    retry_seconds = 1


class ClientGone(RequestError):
    code = grpc.StatusCode.CANCELLED
    http_status = 499


class Unavailable(RequestError):
    code = grpc.StatusCode.UNAVAILABLE
    http_status = 503
    retry_seconds = 1


def no_verifier() -> Unavailable:
    return Unavailable("no verifier is ready; try again")


def slow_client(seconds: float) -> SlowClient:
    return SlowClient(f"the client held up the request for {seconds:g} s (--client-timeout)")


def invalid(field: str, problem: object) -> InvalidRequest:
    return InvalidRequest(f"{field}: {problem}", field)


def too_long(problem: str, remedy: str = "shorten it") -> ContextLengthExceeded:
    return ContextLengthExceeded(f"the prompt is too long: {problem}; {remedy}", "prompt")


@contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """Has errors call a native field by the name that it has in the caller's API."""
    try:
        yield
    except RequestError as error:
        if (native := error.field) and (name := names.get(native)):
            error.field = name
            if str(error).startswith(native):
                error.args = (name + str(error).removeprefix(native),)
        raise
