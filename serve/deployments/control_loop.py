"""A replica's side of the control loop: steps from its engine go up, and plans come down."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from drafting.fleet.failures import Failures
from drafting.fleet.messages import Exercise, Reply, Settings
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
_REST_SECONDS = 5.0
_LONGEST_STEP_SECONDS = 10.0  # for which the answer to a pin waits
_INHERIT_SECONDS = 30.0  # the pin is asked for only once, on a node that is busy starting
_START_SECONDS, _START_TRIES, _START_DRAFTS = 60.0, 2, 40
_AUTOTUNER_FAILED = "A call to the Autotuner failed, and serving goes on: {}"
_LOOP_FAILED = "Paceline's control loop failed, and serving goes on: {}"


class ControlLoop:
    """Separate loops, so that neither a long step nor a lost Autotuner holds up the rest."""

    def __init__(self, engine: "Engine", state: ReplicaState) -> None:
        self.state, self.autotuner = state, AutotunerClient()
        self._engine = engine
        self._plan: Plan | None = None  # the next one for the engine
        self._drafters: tuple[Endpoint, ...] = ()
        self._exchange_now, self._report_now = asyncio.Event(), asyncio.Event()
        self._next_exchange_done = asyncio.Event()
        self._reporting = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._wanted: Exercise | None = None
        self._exercise_now = asyncio.Event()
        self._asked_at: float | None = None
        self._failures = Failures(logger, _LOOP_FAILED.format)
        self._autotuner_failures = Failures(logger, _AUTOTUNER_FAILED.format)

    async def start(self) -> None:
        """Put the engine on the fleet's plan before it takes a request."""
        patient = AutotunerClient(seconds=_INHERIT_SECONDS)
        self.state.inherit(await patient.call_other_releases("current_pin"))
        await self.report()
        self._plan = self._plan or self.state.plan_alone()
        await self._exchange()
        self._tasks = [
            asyncio.create_task(_repeat(self._exchange, self._exchange_now, _EXCHANGE_SECONDS)),
            asyncio.create_task(_repeat(self.report, self._report_now, _HEARTBEAT_SECONDS)),
        ]
        with self._failures.survived(), contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exercise_alone(), _START_SECONDS)
        self._tasks.append(
            asyncio.create_task(_repeat(self._exercise, self._exercise_now, _REST_SECONDS))
        )

    async def _exercise_alone(self) -> None:
        """A busy replica may never again be without users, or be allowed to draft."""
        if not (wanted := self._wanted) or not wanted.at_start:
            return
        for k in wanted.lengths:
            await self._engine.exercise(k)
        for _ in range(_START_TRIES):  # separate drafters take a few steps to join in
            if not self._drafters or self.state.canned_drafts >= _START_DRAFTS:
                return
            await self._engine.exercise(wanted.lengths[0])

    async def _exercise(self) -> None:
        if not (wanted := self._wanted) or not self.state.connected or self._engine.dead:
            return
        began, (drafting, *others) = time.monotonic(), wanted.lengths
        await self._engine.exercise(drafting, wanted.amid_traffic)
        for k in others:
            await self._engine.exercise(k)
        # The tuner and the rollout need steps that have users alone.
        await asyncio.sleep(min(time.monotonic() - began, _REST_SECONDS))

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

    async def catch_up(self) -> None:
        """Give the engine the Autotuner's plan, and the Autotuner the engine's steps."""
        await self.report()
        if not self.state.connected or self._engine.dead:
            return
        self._exchange_now.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._next_exchange_done.wait(), _LONGEST_STEP_SECONDS)
        await self.report()

    async def _exchange(self) -> None:
        if self._engine.dead:
            return
        done, self._next_exchange_done = self._next_exchange_done, asyncio.Event()
        plan, self._plan, self._asked_at = self._plan, None, time.monotonic()
        try:
            steps = await self._engine.exchange(plan, self._drafters)
        finally:
            self._asked_at = None
            done.set()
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
        self._plan, self._drafters, self._wanted = reply.plan, reply.drafters, reply.exercise
        if reply.exercise:
            self._exercise_now.set()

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
