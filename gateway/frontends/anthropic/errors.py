from gateway.errors import RequestError
from gateway.frontends.bodies import Json

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    kind = _KINDS.get(error.http_status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
