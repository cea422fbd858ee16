"""Paceline's own routes, added to vLLM's app."""

from collections.abc import Callable

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict, ValidationError

from drafting.errors import PacelineError
from drafting.fleet.status import Status
from serve.deployments.autotuner_client import AutotunerFailedError, AutotunerUnreachableError
from serve.deployments.control_loop import ControlLoop
from serve.http.errors import error_response
from serve.http.speculation import read_status, set_pin
from serve.telemetry.scrape import all_metrics

_MAX_PIN_BYTES = 1024


class PinRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    pinned: int | None


def add_routes(app: FastAPI, loop: ControlLoop, ailment: Callable[[], str | None]) -> None:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        problem = ailment()
        return error_response(503, problem) if problem else Response()

    @router.get("/metrics")
    @router.get("/metrics/", include_in_schema=False)
    async def metrics() -> Response:
        return Response(await all_metrics(), media_type="text/plain; version=0.0.4; charset=utf-8")

    @router.get("/speculation")
    async def speculation() -> Status:
        return await read_status(loop)

    @router.put("/speculation", response_model=Status)
    async def pin(request: Request) -> Status | Response:
        # Read by hand, so that `curl -d` works without a Content-Type.
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_PIN_BYTES:
                return error_response(413, f"the body is over the limit of {_MAX_PIN_BYTES} bytes")
        try:
            return await set_pin(loop, PinRequest.model_validate_json(body).pinned)
        except ValidationError:
            return error_response(400, 'send {"pinned": K} with a whole K, or {"pinned": null}')
        except PacelineError as refusal:
            return error_response(400, str(refusal))
        except AutotunerFailedError as error:
            told = f"the Autotuner failed with {error}; the pin may not hold. See its log"
            return error_response(500, told)
        except AutotunerUnreachableError:
            return error_response(503, "the Autotuner is restarting; try again in a few seconds")

    # In front, to hide vLLM's own: its /health stays 200 while the engine is frozen.
    app.router.routes[:0] = router.routes
