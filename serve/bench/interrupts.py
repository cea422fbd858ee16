"""Ends a benchmark in good order, so that its servers stop and its pin is restored."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Iterator

_GRACE_SECONDS = 5.0
"""A terminal that closes, or `timeout`, may signal twice. The second must not end the tidying."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP all come out of the block as KeyboardInterrupt."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last < _GRACE_SECONDS:
            return
        last = time.monotonic()
        with contextlib.suppress(RuntimeError):  # no loop is running
            if [task for task in asyncio.all_tasks() if task.cancel()]:
                asyncio.get_running_loop().call_soon_threadsafe(lambda: None)  # wakes it
                return
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, interrupt)
    try:
        yield
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
