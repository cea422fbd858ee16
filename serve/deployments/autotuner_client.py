"""Calls Autotuners, across their restarts. Each release of an application has its own."""

import asyncio
from contextvars import Context
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError

from cluster.ray_internals import autotuner_name, serve_actor, serve_actors
from drafting.fleet.failures import cause_of

CALL_SECONDS = 1.5


class AutotunerUnreachableError(Exception):
    """A call has no result."""


class AutotunerFailedError(AutotunerUnreachableError):
    """The Autotuner runs, and raised an exception. The message is that exception."""


class AutotunerClient:
    def __init__(self, name: str | None = None, seconds: float = CALL_SECONDS) -> None:
        """Without a name, that of this replica's release. A call is given up after `seconds`."""
        self._seconds = seconds
        # `serve.get_deployment_actor` finds only the caller's own, and drafters need the Target's.
        context = serve.get_replica_context()
        self._app = context.app_name
        self._name = name or autotuner_name(self._app, context.code_version or "")
        self._actor: Any = None

    async def call(self, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(self._seconds):
                if self._actor is None:
                    self._actor = await asyncio.to_thread(serve_actor, self._name)
                # In an empty context it is no child of the request, so Ray does not cancel it when
                # a client leaves. The actor would wait for ever for that call (ray#65785).
                return await Context().run(getattr(self._actor, method).remote, *args)
        except RayTaskError as error:
            raise AutotunerFailedError(cause_of(error.cause)) from error
        except (RayError, TimeoutError, ValueError, AttributeError) as error:
            self._actor = None  # a restarted actor has a new handle
            raise AutotunerUnreachableError(repr(error)) from error

    async def call_other_releases(self, method: str, *args: Any) -> list[Any]:
        """The answers of those that answer. There are other releases only during a rollout."""
        prefix = autotuner_name(self._app, "\0").partition("\0")[0]
        try:
            names = await asyncio.wait_for(asyncio.to_thread(serve_actors, prefix), self._seconds)
        except (RayError, TimeoutError):
            return []
        others = [AutotunerClient(name, self._seconds) for name in names if name != self._name]
        calls = [other.call(method, *args) for other in others]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]
