"""Notices an engine that has died or frozen, and ends it so that its clients get an error."""

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING

import psutil

from serve.deployments.control_loop import ControlLoop

if TYPE_CHECKING:
    from drafting.engine.server import Engine

logger = logging.getLogger("ray.serve")

_FROZEN_SECONDS = 10.0
"""An engine that answers nothing and uses no processor time for this long is frozen."""


class StallDetector:
    """Tells a frozen engine from one in a long prefill, which also answers late but is at work."""

    def __init__(self, max_step_s: float, workers_elsewhere: bool = False) -> None:
        """A hung GPU collective keeps a core spinning, so after `max_step_s` work is no excuse."""
        self._max_step_s, self._workers_elsewhere = max_step_s, workers_elsewhere
        self._worked = 0.0
        self._worked_at = time.monotonic()

    def stalled(self, unanswered_seconds: float) -> bool:
        now = time.monotonic()
        if unanswered_seconds < 1:
            self._worked_at = now
            return False
        worked, stopped = _children_at_work()
        # The peers of a stopped worker spin while they wait for it.
        # Workers that Ray runs are no children of this process, so they are taken to be at work.
        if (self._workers_elsewhere or abs(worked - self._worked) > 0.5) and not stopped:
            self._worked, self._worked_at = worked, now
        idle_seconds = min(now - self._worked_at, unanswered_seconds)
        return idle_seconds > _FROZEN_SECONDS or unanswered_seconds > self._max_step_s


def _children_at_work() -> tuple[float, bool]:
    """Their processor seconds, and whether one is stopped."""
    total, stopped = 0.0, False
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
            stopped |= child.status() == psutil.STATUS_STOPPED
    return total, stopped


class Watchdog:
    def __init__(self, engine: "Engine", loop: ControlLoop, stalls: StallDetector) -> None:
        self._engine, self._loop = engine, loop
        self._stalls = stalls
        self._failure: str | None = None
        self._task = asyncio.create_task(self._watch())

    def ailment(self) -> str | None:
        """Why a request would not be served."""
        return self._failure or ("the engine has died" if self._engine.dead else None)

    def stop(self) -> None:
        self._task.cancel()

    async def _watch(self) -> None:
        children: list[psutil.Process] = psutil.Process().children(recursive=True)
        while not self.ailment():
            slept_at = time.monotonic()
            await asyncio.sleep(1)
            if time.monotonic() - slept_at > _FROZEN_SECONDS:
                continue  # the whole server was suspended, and the engine has had no time to answer
            if self._stalls.stalled(self._loop.unanswered_seconds):
                self._failure = "the engine has stopped answering"
        logger.error("Ending this replica, since %s. Serve will replace it.", self.ailment())
        # A dead engine's workers are no longer this process's descendants.
        for child in {*children, *psutil.Process().children(recursive=True)}:
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._engine.fail_requests()
        self._loop.note_failure()
