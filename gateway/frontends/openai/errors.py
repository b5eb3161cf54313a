from gateway.errors import RequestError
from gateway.frontends.bodies import Json


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    message, field = str(error), error.field
    if field == "structured_output":  # the native name of two fields here
        message = message.replace(field, "response_format or structured_outputs", 1)
        field = "response_format"
    return {"error": {"message": message, "type": kind, "param": field, "code": error.reason}}
