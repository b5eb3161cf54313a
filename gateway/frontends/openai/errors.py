from pydantic_core import to_json
from starlette.responses import Response

from gateway.errors import InvalidRequest, Overloaded, RequestError, Unauthenticated
from gateway.frontends.openai.schema import Json


class UnknownModel(InvalidRequest):
    http_status = 404


class TooLarge(InvalidRequest):
    http_status = 413


_CODES = {
    UnknownModel: "model_not_found",
    Unauthenticated: "invalid_api_key",
    Overloaded: "rate_limit_exceeded",
}


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    message, field = str(error), error.field
    if field == "structured_output":  # the native name of two fields here
        message = message.replace(field, "response_format or structured_outputs", 1)
        field = "response_format"
    code = _CODES.get(type(error))
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.http_status)
    if error.retry_seconds:
        response.headers["retry-after"] = str(error.retry_seconds)
    if isinstance(error, Unauthenticated):
        response.headers["www-authenticate"] = "Bearer"
    return response
