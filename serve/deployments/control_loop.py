"""A replica's side of the control loop: steps from its engine go up, and plans come down."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from drafting.counts import Totals
from drafting.errors import PacelineError
from drafting.fleet.fleet import Fleet
from drafting.fleet.messages import Backup, Outlook, Pin, Replica, Reply, Report, Settings
from drafting.fleet.status import Status, across_releases
from drafting.fleet.windows import Activity
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from drafting.step import Step
from serve.deployments.autotuner_client import (
    CALL_SECONDS,
    AutotunerClient,
    AutotunerUnreachableError,
)

if TYPE_CHECKING:
    from drafting.engine.server import Engine

logger = logging.getLogger("ray.serve")

_EXCHANGE_SECONDS = 0.35
_HEARTBEAT_SECONDS = 0.7


class Link:
    """Two loops, so that neither a long step nor a lost Autotuner holds up the other side."""

    def __init__(self, engine: "Engine", replica: Replica, settings: Settings) -> None:
        self._engine = engine
        self._replica = replica
        self._settings = replace(settings, stamp=time.time())
        self._autotuner = AutotunerClient()
        self._drafters: tuple[Endpoint, ...] = ()
        self.in_sync = False
        self._steps: list[Step] = []
        self.totals = Totals()
        self.outlook = Outlook()
        self.k = settings.max_k
        self.waited, self.stalls = 0.0, 0
        self._activity = Activity()
        self._pin = Pin()
        self._backup: Backup | None = None
        self._plan: Plan | None = None  # the next one for the engine
        self._exchange_now, self._report_now = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._exercising: asyncio.Task[None] | None = None
        self._asked_at: float | None = None

    async def start(self) -> None:
        """Put the engine on the fleet's plan before it takes a request."""
        for pin in await self._autotuner.call_other_releases("current_pin"):
            if pin.stamp > self._pin.stamp and (pin.k or 0) <= self._settings.max_k:
                self._pin = pin
        self._plan = self._stand_in()[1].plan
        await self._report()
        await self._exchange()
        self._tasks = [
            asyncio.create_task(_repeat(self._exchange, self._exchange_now, _EXCHANGE_SECONDS)),
            asyncio.create_task(_repeat(self._report, self._report_now, _HEARTBEAT_SECONDS)),
        ]

    def configure(self, settings: Settings) -> None:
        self._settings = replace(settings, stamp=time.time())
        self._report_now.set()

    def note_failure(self) -> None:
        self.outlook = replace(self.outlook, failed_at=time.time())
        self._report_now.set()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(Exception):  # the engine or the Autotuner may be gone already
            await asyncio.wait_for(self._exchange(), CALL_SECONDS)
            await self._report()
            await self._call("save")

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
            self.totals += Totals.of(steps)
            self.waited += sum(step.waited for step in steps)
            self.stalls += sum(step.stalls for step in steps)
            self._activity.add(steps)
            self.k = next((k for k, _ in self._activity.steps_by_k().most_common(1)), self.k)
            self._steps += steps
            self._report_now.set()

    async def _report(self) -> None:
        steps, self._steps = self._steps, []
        backup = None if self.in_sync else self._backup
        failed_at = self.outlook.failed_at
        report = Report(
            self._replica, steps, self.totals, self._pin, backup, self._settings, failed_at
        )
        try:
            reply: Reply = await self._call("report", report)
        except AutotunerUnreachableError:
            return
        self.in_sync, self._drafters = True, reply.drafters
        failed_at = max(reply.outlook.failed_at, self.outlook.failed_at)
        self.outlook = replace(reply.outlook, failed_at=failed_at)
        if reply.exercise and self._tasks and (not self._exercising or self._exercising.done()):
            self._exercising = asyncio.create_task(self._engine.exercise())
        if reply.pin != self._pin:
            self._activity = Activity()
            self._exchange_now.set()
        self._plan, self._pin, self._backup = reply.plan, reply.pin, reply.backup or self._backup

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            return await self._autotuner.call(method, *args)
        except AutotunerUnreachableError as error:
            if self.in_sync:
                logger.warning("The Autotuner does not answer; keeping the last plan: %s", error)
            self.in_sync = False  # if it restarts, it needs its state back
            raise

    def _stand_in(self) -> tuple[Fleet, Reply]:
        """The fleet as this replica last knew it."""
        fleet = Fleet(replace(self._settings, state_path=None))
        return fleet, fleet.report(Report(self._replica, [], self.totals, self._pin, self._backup))

    async def status(self) -> Status:
        own, others = await asyncio.gather(
            self._dated_status(), self._autotuner.call_other_releases("dated_status")
        )
        dated = sorted([own, *others], key=lambda pair: -pair[0])
        return across_releases([status for _, status in dated])

    async def _dated_status(self) -> tuple[float, Status]:
        if self.in_sync:  # otherwise a restarted Autotuner may not have its state back yet
            with contextlib.suppress(AutotunerUnreachableError):
                since, status = await self._call("dated_status")
                return since, status
        status = self._stand_in()[0].status()
        status.autotuner = "unreachable"
        status.warnings.append(
            "The Autotuner does not answer. Replicas keep their last plan until Serve restarts it; "
            "this is one replica's view."
        )
        return 0.0, status

    async def pin(self, k: int | None) -> Status:
        outcome: Status | PacelineError = await self._call("pin", k)
        if isinstance(outcome, PacelineError):
            raise outcome
        others = await self._autotuner.call_other_releases("pin", k)
        await self._report()  # from here on, this replica would restore the pin
        return await self.status() if others else across_releases([outcome])


async def _repeat(action: Any, sooner: asyncio.Event, seconds: float) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(sooner.wait(), seconds)
        sooner.clear()
        try:
            await action()
        except Exception:
            logger.exception("Paceline's control loop failed once; serving goes on")
