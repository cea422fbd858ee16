"""A program that waits for its input to close, then ends each process that has a given variable.

It waits for as long as a server runs, so it imports little.
"""

import sys
import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2  # in which multiprocessing's tracker frees an engine's shared memory
_GIVE_UP_SECONDS = 30  # a process that hangs in a driver cannot be killed


def _marked(name: str, value: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get(name) == value]


def _reap(name: str, value: str) -> None:
    began, asked = time.monotonic(), set()
    while (seconds := time.monotonic() - began) < _GIVE_UP_SECONDS:
        if not (left := _marked(name, value)):
            return
        for process in left:
            with suppress(psutil.Error):
                if seconds > _GRACE_SECONDS:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    sys.stdin.read()
    _reap(*sys.argv[1:])
