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
"""An engine that answers nothing, and neither runs nor waits to run, for this long is frozen."""
_LONGEST_LOOK_SECONDS = 3.0
"""One look at an engine stands for at most this long, since its watcher may be starved too."""


class StallDetector:
    """Tells a frozen engine from one that answers late, in a long prefill or starved of CPU.

    The engine is all of this process's descendants. Ask `stalled` every second or two.
    """

    def __init__(
        self, max_step_s: float, workers_elsewhere: bool = False, frozen_s: float = _FROZEN_SECONDS
    ) -> None:
        """A hung GPU collective keeps a core spinning, so after `max_step_s` work is no excuse."""
        self._max_step_s, self._frozen_s = max_step_s, frozen_s
        self._workers_elsewhere = workers_elsewhere
        self._worked = self._idle_seconds = 0.0
        self._looked_at = time.monotonic()

    def stalled(self, unanswered_seconds: float) -> bool:
        before, self._looked_at = self._looked_at, time.monotonic()
        if unanswered_seconds < 1:
            self._idle_seconds = 0.0
            return False
        children = psutil.Process().children(recursive=True)
        worked, stopped = _work_of(children)
        # The peers of a stopped worker spin while they wait for it.
        # Workers that Ray runs are no children of this process, so they are taken to be at work.
        if (self._workers_elsewhere or abs(worked - self._worked) > 0.5) and not stopped:
            self._worked, self._idle_seconds = worked, 0.0
        # Waiting to run only holds the count, since a frozen engine's timers still wake at times.
        elif stopped or not any(map(_is_runnable, children)):
            self._idle_seconds += min(self._looked_at - before, _LONGEST_LOOK_SECONDS)
        self._idle_seconds = min(self._idle_seconds, unanswered_seconds)
        return self._idle_seconds > self._frozen_s or unanswered_seconds > self._max_step_s


def _work_of(processes: list[psutil.Process]) -> tuple[float, bool]:
    """Their processor seconds, and whether one is stopped."""
    total, stopped = 0.0, False
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
            stopped |= process.status() == psutil.STATUS_STOPPED
    return total, stopped


def _is_runnable(process: psutil.Process) -> bool:
    """Whether any of its threads runs, or waits for a core or for its cgroup's next quota."""
    with contextlib.suppress(psutil.Error):
        for thread in process.threads():
            with contextlib.suppress(psutil.Error):
                if psutil.Process(thread.id).status() == psutil.STATUS_RUNNING:
                    return True
    return False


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
