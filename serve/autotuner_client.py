"""Calls the Autotuner of this replica's release, across its restarts."""

import asyncio
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve._private.utils import get_deployment_actor_name

from serve.autotuner import AUTOTUNER

CALL_SECONDS = 1.5


class AutotunerUnreachableError(Exception):
    pass


class AutotunerClient:
    def __init__(self) -> None:
        # `serve.get_deployment_actor` finds only the caller's own, and drafters need the Target's.
        context = serve.get_replica_context()
        owner = DeploymentID(name="Target", app_name=context.app_name)
        self._name = get_deployment_actor_name(owner, AUTOTUNER, context.code_version or "")
        self._actor: Any = None

    async def call(self, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                if self._actor is None:
                    self._actor = await asyncio.to_thread(
                        ray.get_actor, self._name, SERVE_NAMESPACE
                    )
                return await getattr(self._actor, method).remote(*args)
        except (RayError, TimeoutError, ValueError) as error:
            self._actor = None  # a restarted actor has a new handle
            raise AutotunerUnreachableError(repr(error)) from error
