"""Errors in OpenAI's shape."""

import logging
from typing import Any

from dynamo_mm.errors import CONTEXT_LENGTH_IS, RequestError

_log = logging.getLogger(__name__)

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "service_unavailable_error",
}


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", 503)


def as_request_error(error: Exception) -> RequestError:
    """What the client is told. The details of our own faults go only to the log."""
    if isinstance(error, RequestError):
        return error
    _log.error("A request failed unexpectedly", exc_info=error)
    return RequestError("The server failed to handle this request. Its log has the cause.", 500)


def error_body(error: RequestError) -> dict[str, Any]:
    general = "invalid_request_error" if error.status < 500 else "server_error"
    kind = ERROR_TYPES.get(error.status, general)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": _code(error)}
    }


def _code(error: RequestError) -> str | None:
    if str(error).removeprefix(f"{error.param}: ").startswith(CONTEXT_LENGTH_IS):
        return "context_length_exceeded"
    if error.status == 404 and error.param == "model":
        return "model_not_found"
    if error.status == 400 and error.param == "previous_response_id":
        return "previous_response_not_found"
    return "invalid_api_key" if error.status == 401 else None
