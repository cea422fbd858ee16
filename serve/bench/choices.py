"""From the options of `paceline bench`, as they were typed, to a load."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafting.errors import PacelineError
from serve.bench.driver import MAX_STREAMS
from serve.bench.load import MAX_PHASE_REQUESTS, Load, Paced, Replay
from serve.bench.prompts import read_workloads

_STREAMS = "1,8,32"
_PACED_SECONDS = 30


def words(text: str) -> list[str]:
    return re.split(r"[,\s]+", text.strip(", "))


def numbers(option: str, text: str, least: int, most: int, more: str = "") -> list[int]:
    if not all(word.isdecimal() and least <= int(word[:9]) <= most for word in words(text)):
        raise PacelineError(
            f"{option} is {text!r}; list whole numbers from {least} to {most}{more}, with commas"
        )
    return [int(word) for word in words(text)]


def _positive(option: str, written: str | float) -> float:
    try:
        value = float(written)
    except ValueError:
        value = math.nan
    if not 1e-3 <= value <= 1e6:
        raise PacelineError(f"{option} has {written!r}; give a number from 0.001 to a million")
    return value


@dataclass(frozen=True)
class Choices:
    """None where an option was left out."""

    prompts: Sequence[Path] = ()
    prompt_key: str | None = None
    concurrency: str | None = None
    rate: str | None = None
    speed: float | None = None
    duration: float | None = None
    shift: bool = False
    max_tokens: int | None = None
    requests: int | None = None
    rounds: int = 1
    repeats: int = 3

    def load(self) -> Load:
        """Logs are replayed, unless another pace is asked for."""
        paces = {"--concurrency": self.concurrency, "--rate": self.rate, "--speed": self.speed}
        if len(given := [option for option, value in paces.items() if value is not None]) > 1:
            raise PacelineError(f"{' and '.join(given)} each set the pace; give only one")
        if (self.requests or 0) > MAX_PHASE_REQUESTS:
            raise PacelineError(f"--requests is {self.requests}; use {MAX_PHASE_REQUESTS} or less")
        if self.speed is not None and not self.prompts:
            raise PacelineError("--speed is for replaying a log; name one with --prompts")
        workloads = read_workloads(self.prompts, self.prompt_key)
        are_logs = all(w.first.seconds is not None or w.first.unread_time for w in workloads)
        options: dict[str, Any] = {"shift": self.shift, "repeats": self.repeats}
        options |= {"max_tokens": self.max_tokens, "caps": True} if self.max_tokens else {}
        options |= {"requests": self.requests} if self.requests else {}
        if self.duration is not None:
            options["seconds"] = _positive("--duration", self.duration)

        if self.rate is not None:
            rates = [_positive("--rate", word) for word in words(self.rate)]
            options.setdefault("seconds", 0 if self.requests else _PACED_SECONDS)
            return Paced(workloads, [], rates=rates, **options)
        if self.speed is not None or (are_logs and not given):
            speed = _positive("--speed", 1 if self.speed is None else self.speed)
            return Replay(workloads, [], speed=speed, **options)
        if "seconds" in options:
            raise PacelineError("--duration is for --rate or a replay; size streams by --requests")
        streams = _STREAMS if self.concurrency is None else self.concurrency
        levels = numbers("--concurrency", streams, 1, MAX_STREAMS)
        return Load(workloads, levels, rounds=self.rounds, **options)
