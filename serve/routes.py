"""Paceline's own routes, added to vLLM's app."""

import hmac
import os
from collections.abc import Callable

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict, ValidationError

from drafting.faults import PacelineError
from drafting.status import Status
from serve.autotuner_client import AutotunerUnreachableError
from serve.link import Link

_MAX_PIN_BYTES = 1024


class PinRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    pinned: int | None


def error_response(status: int, message: str) -> JSONResponse:
    """An error in OpenAI's shape."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": message, "type": kind, "param": None, "code": status}}
    return JSONResponse(body, status, {"Retry-After": "5"} if status == 503 else None)


def add_routes(app: FastAPI, link: Link, ailment: Callable[[], str | None]) -> None:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        problem = ailment()
        return error_response(503, problem) if problem else Response()

    @router.get("/speculation")
    async def speculation() -> Status:
        return await link.status()

    @router.put("/speculation", response_model=Status)
    async def pin(request: Request) -> Status | Response:
        # vLLM's own check covers only its inference routes.
        key, given = os.environ.get("VLLM_API_KEY"), request.headers.get("Authorization", "")
        if key and not hmac.compare_digest(given.encode(), f"Bearer {key}".encode()):
            return error_response(401, "pinning needs VLLM_API_KEY as a bearer token")
        # Read by hand, so that `curl -d` works without a Content-Type.
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_PIN_BYTES:
                return error_response(413, f"the body is over the limit of {_MAX_PIN_BYTES} bytes")
        try:
            return await link.pin(PinRequest.model_validate_json(body).pinned)
        except ValidationError:
            return error_response(400, 'send {"pinned": K} with a whole K, or {"pinned": null}')
        except PacelineError as refusal:
            return error_response(400, str(refusal))
        except AutotunerUnreachableError:
            return error_response(503, "the Autotuner is restarting; try again in a few seconds")

    # In front, so that this /health hides vLLM's, which stays 200 while the engine is frozen.
    app.router.routes[:0] = router.routes
