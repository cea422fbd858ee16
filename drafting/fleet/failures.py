"""Exceptions that serving outlives: each is logged with its cause, but not each time."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from drafting.errors import PacelineError

_CURRENT_SECONDS = 30.0
_LOG_SECONDS = 600.0
_MAX_CAUSE_CHARACTERS = 300


def cause_of(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE_CHARACTERS]


def failure_warning(cause: str) -> str:
    return (
        f"The Autotuner failed with {cause}. Answers are not affected, but K may not follow the "
        "load. This is a fault in Paceline: report it with the traceback in the Autotuner's log."
    )


@dataclass
class _Failure:
    cause: str = ""
    seen_at: float = float("-inf")
    logged_at: float = float("-inf")


class Failures:
    def __init__(
        self,
        logger: logging.Logger,
        wording: Callable[[str], str] = failure_warning,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._logger, self._wording, self._clock = logger, wording, clock
        self._known: dict[object, _Failure] = {}

    def note(self, error: BaseException) -> None:
        # By its place and not its message, which may hold a new number every time.
        places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        failure = self._known.setdefault((type(error).__name__, *places[-1:]), _Failure())
        failure.cause, failure.seen_at = cause_of(error), self._clock()
        if failure.seen_at - failure.logged_at >= _LOG_SECONDS:
            failure.logged_at = failure.seen_at
            self._logger.error(self._wording(failure.cause), exc_info=error)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """The exception goes on to the caller. A refusal is no failure."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, PacelineError):
                self.note(error)
            raise

    @contextmanager
    def survived(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(error)

    def warnings(self) -> list[str]:
        since = self._clock() - _CURRENT_SECONDS
        return [self._wording(f.cause) for f in self._known.values() if f.seen_at > since]
