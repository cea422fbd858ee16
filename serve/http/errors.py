"""Errors in OpenAI's shape."""

from starlette.responses import JSONResponse

RETRY_AFTER_SECONDS = {429: 1, 503: 5}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_response(status: int, message: str) -> JSONResponse:
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    body = {"error": {"message": message, "type": kind, "param": None, "code": status}}
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status == 408:  # the rest of the body must not be read as a request
        headers["Connection"] = "close"
    if status in RETRY_AFTER_SECONDS:
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS[status])
    return JSONResponse(body, status, headers)


def body_too_large(max_bytes: int) -> str:
    return f"the body is over limits.max_body_mib ({max_bytes / 2**20:g} MiB); send less"


def body_too_late(max_seconds: float) -> str:
    return f"the body did not arrive within limits.max_body_s ({max_seconds:g} s); try again"
