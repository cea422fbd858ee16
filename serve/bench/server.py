"""One server's processes: starting, pausing and ending them."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import psutil

from drafting.errors import PacelineError
from serve.http.client import answers

_START_SECONDS = 3600
_RESUME_SECONDS = 60
_STOP_SECONDS = 60


class NoRoomError(PacelineError):
    """A server did not start, for want of memory."""


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str]
    url: str


class Server:
    def __init__(self, url: str, pid: int) -> None:
        self.url = url
        self._root = psutil.Process(pid)
        self._paused: list[psutil.Process] = []

    def processes(self) -> list[psutil.Process]:
        """Each comes after its parent."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._root, *self._root.children(recursive=True)]
        return []

    def memory_bytes(self) -> int:
        """Proportional set size, so that a page that its processes share counts once."""
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def pause(self) -> None:
        """An idle Ray takes 10 to 20% of a core, which would slow the arm being measured.

        A lower priority would do too, but only root could raise it again.
        """
        while running := [p for p in self.processes() if p not in self._paused]:
            self._paused += running
            _send(running, signal.SIGSTOP)

    def resume(self) -> None:
        if not self._paused:
            return
        self.wake()
        deadline = time.monotonic() + _RESUME_SECONDS
        while not answers(f"{self.url}/health"):
            if time.monotonic() > deadline:
                raise PacelineError(
                    "the server died while it waited for its turn, perhaps for want of memory; "
                    "free some, or pass --one-at-a-time"
                )
            time.sleep(0.5)

    def wake(self) -> None:
        # Children first: Paceline's watchdog takes a stopped child for a frozen engine.
        _send(self._paused[::-1], signal.SIGCONT)
        self._paused = []


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil also notices a reused id
            process.send_signal(number)


@contextlib.contextmanager
def serving(launch: Launch) -> Iterator[Server]:
    """A server that answers. None of its processes outlives the block."""
    env = {**os.environ, **launch.env}
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            launch.command, env=env, stdout=log, stderr=log, start_new_session=True
        )
        server = Server(launch.url, child.pid)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not answers(f"{launch.url}/health"):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise start_failure(log.read().decode(errors="replace"), child.returncode)
                time.sleep(1)
            yield server
        finally:
            _end(server, child)


def start_failure(log: str, status: int | None) -> PacelineError:
    tail = "\n".join(log.splitlines()[-15:])
    signs = ("is less than requested memory", "can't allocate memory", "Cannot allocate memory")
    no_room = status == -signal.SIGKILL or any(sign in log for sign in signs)
    kind = NoRoomError if no_room else PacelineError
    return kind(f"the server did not start. Its last words:\n{tail}")


def _end(server: Server, child: "subprocess.Popen[bytes]") -> None:
    processes = server.processes()
    try:
        server.wake()
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
    finally:  # also after a second Ctrl-C
        _send([*processes, *server.processes()], signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        psutil.wait_procs(processes, timeout=3)  # their memory is for the next arm
