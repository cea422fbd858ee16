"""A replica's side of the control loop: steps from its engine go up, and plans come down."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from drafting.fleet.failures import Failures
from drafting.fleet.messages import Reply, Settings
from drafting.fleet.replica_state import ReplicaState
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from serve.deployments.autotuner_client import (
    CALL_SECONDS,
    AutotunerClient,
    AutotunerFailedError,
    AutotunerUnreachableError,
)

if TYPE_CHECKING:
    from drafting.engine.server import Engine

logger = logging.getLogger("ray.serve")

_EXCHANGE_SECONDS = 0.35
_HEARTBEAT_SECONDS = 0.7
_AUTOTUNER_FAILED = "A call to the Autotuner failed, and serving goes on: {}"
_LOOP_FAILED = "Paceline's control loop failed, and serving goes on: {}"


class ControlLoop:
    """Two loops, so that neither a long step nor a lost Autotuner holds up the other side."""

    def __init__(self, engine: "Engine", state: ReplicaState) -> None:
        self.state, self.autotuner = state, AutotunerClient()
        self._engine = engine
        self._plan: Plan | None = None  # the next one for the engine
        self._drafters: tuple[Endpoint, ...] = ()
        self._exchange_now, self._report_now = asyncio.Event(), asyncio.Event()
        self._reporting = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._exercising: asyncio.Task[None] | None = None
        self._asked_at: float | None = None
        self._autotuner_failures = Failures(logger, _AUTOTUNER_FAILED.format)

    async def start(self) -> None:
        """Put the engine on the fleet's plan before it takes a request."""
        self.state.inherit(await self.autotuner.call_other_releases("current_pin"))
        await self.report()
        self._plan = self._plan or self.state.plan_alone()
        await self._exchange()
        self._tasks = [
            asyncio.create_task(_repeat(self._exchange, self._exchange_now, _EXCHANGE_SECONDS)),
            asyncio.create_task(_repeat(self.report, self._report_now, _HEARTBEAT_SECONDS)),
        ]

    def configure(self, settings: Settings) -> None:
        self.state.configure(settings)
        self._report_now.set()

    def note_failure(self) -> None:
        self.state.note_failure()
        self._report_now.set()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(Exception):  # the engine or the Autotuner may be gone already
            await asyncio.wait_for(self._exchange(), CALL_SECONDS)
            await self.report()
            await self.call("save")

    @property
    def unanswered_seconds(self) -> float:
        """How long the engine's loop has kept the latest exchange waiting."""
        return 0.0 if self._asked_at is None else time.monotonic() - self._asked_at

    async def _exchange(self) -> None:
        if self._engine.dead:
            return
        plan, self._plan, self._asked_at = self._plan, None, time.monotonic()
        try:
            steps = await self._engine.exchange(plan, self._drafters)
        finally:
            self._asked_at = None
        if steps:
            self.state.add(steps)
            self._report_now.set()

    async def report(self) -> None:
        async with self._reporting:
            try:
                reply: Reply = await self.call("report", self.state.report())
            except AutotunerUnreachableError:
                return
            if reply.pin != self.state.pin:
                self._exchange_now.set()
            self.state.receive(reply)
        self._plan, self._drafters = reply.plan, reply.drafters
        if reply.exercise and self._tasks and (not self._exercising or self._exercising.done()):
            self._exercising = asyncio.create_task(self._engine.exercise())

    async def call(self, method: str, *args: Any) -> Any:
        """This release's Autotuner."""
        try:
            return await self.autotuner.call(method, *args)
        except AutotunerFailedError as error:
            self._autotuner_failures.note(error)
            if method == "report":
                self.state.disconnect(str(error))
            raise
        except AutotunerUnreachableError as error:
            if self.state.connected or self.state.failure:
                logger.warning("The Autotuner does not answer; keeping the last plan: %s", error)
            self.state.disconnect()
            raise


async def _repeat(
    action: Callable[[], Awaitable[None]], sooner: asyncio.Event, seconds: float
) -> None:
    failures = Failures(logger, _LOOP_FAILED.format)
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(sooner.wait(), seconds)
        sooner.clear()
        with failures.survived():
            await action()
