"""Bad input, told so that its author can fix it."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

START_FAILED = "Paceline's engine did not start: "
"""Marks a replica's own words in Ray's logs and statuses."""
NOTE_PREFIX = "Paceline: "
WARNING_PREFIX = "Paceline warning: "
"""These two mark the lines of a log that `paceline run` passes on."""


@dataclass(frozen=True)
class Fault:
    key: str
    """Where it is, as a dotted path such as `drafter.method`."""
    message: str
    """What is wrong, and the cure."""
    level: Literal["error", "warning", "skipped"] = "error"
    line: int | None = None

    def __str__(self) -> str:
        place = f"line {self.line}: " if self.line else ""
        return f"{place}{self.key}: {self.message}" if self.key else place + self.message


class PacelineError(Exception):
    """An error that commands print as it is, without a traceback."""


def raise_errors(faults: Iterable[Fault]) -> None:
    if errors := [str(fault) for fault in faults if fault.level == "error"]:
        raise PacelineError("\n".join(errors))


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """The nearest valid name, or else the choices."""
    by_folded = {name.casefold(): name for name in valid}
    if close := get_close_matches(str(wrong).casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    if len(by_folded) <= 20:
        return f"choose from {', '.join(by_folded.values())}"
    nearest = get_close_matches(str(wrong).casefold(), by_folded, n=3, cutoff=0)
    return f"the nearest names are {', '.join(by_folded[name] for name in nearest)}"
