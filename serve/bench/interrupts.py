"""Ends a benchmark in good order, so that its servers stop and its pin is restored."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

_GRACE_SECONDS = 5.0
"""A terminal that closes, or `timeout`, may signal twice. The second must not end the tidying."""

_Result = TypeVar("_Result")


class _Interrupts:
    """Raised just anywhere inside asyncio, KeyboardInterrupt leaves half-made loops and tasks."""

    def __init__(self) -> None:
        self._last = -math.inf
        self._is_running = self._is_pending = False
        self._task: asyncio.Task[Any] | None = None

    def listen(self) -> None:
        """From now on Ctrl-C, SIGTERM and SIGHUP all raise KeyboardInterrupt."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        if time.monotonic() - self._last < _GRACE_SECONDS:
            return
        self._last = time.monotonic()
        if not self._is_running:
            raise KeyboardInterrupt
        self._is_pending = True
        if self._task:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """As `asyncio.run`."""

        async def cancellable() -> _Result:
            self._task = asyncio.current_task()
            try:
                if self._is_pending:
                    raise asyncio.CancelledError
                return await work
            finally:
                self._task = None

        with contextlib.closing(work):
            try:
                self._is_running = True
                return asyncio.run(cancellable())
            finally:
                self._is_running = False
                if self._is_pending:
                    self._is_pending = False
                    raise KeyboardInterrupt from None


interrupts = _Interrupts()
