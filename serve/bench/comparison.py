"""Runs a benchmark: brings arms up as memory allows, and gives each its turns."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime

from drafting.engine.cpu.memory import memory_bytes
from drafting.errors import PacelineError
from serve.bench import machine
from serve.bench.arms import Contender
from serve.bench.load import Endpoint, Load, Turn, measure, warm_up
from serve.bench.results import Arm, Phase, Results
from serve.bench.schedule import another_fits, in_order
from serve.bench.server import NoRoomError, Server, serving


@dataclass
class _Started:
    name: str
    endpoint: Endpoint
    k: int | None = None
    has: list[str] = field(default_factory=list)
    server: Server | None = None
    start_seconds: float | None = None
    memory_bytes: int = 0
    alternated: bool = False
    phases: list[Phase] = field(default_factory=list)

    def record(self) -> Arm:
        return Arm(
            name=self.name,
            k=self.k,
            has=self.has,
            start_seconds=self.start_seconds,
            memory_gib=round(self.memory_bytes / 2**30, 2) or None,
            alternated=self.alternated,
            phases=self.phases,
        )


class Comparison:
    """One run. `save` gets the results after every turn, so that a later failure loses nothing."""

    def __init__(
        self, load: Load, save: Callable[[Results], None], tell: Callable[[str], None]
    ) -> None:
        self._load, self._save, self._tell = load, save, tell
        self._arms: list[_Started] = []
        self._hardware, self._versions = machine.hardware(), machine.versions()
        self._prompts: set[str] = set()

    def of_endpoint(self, url: str) -> Results:
        self._arms.append(_Started("endpoint", asyncio.run(warm_up(url, self._load.max_tokens))))
        self._take(self._arms, self._load.turns())
        return self._results(finished=True)

    def of_arms(
        self, contenders: Sequence[Contender], together: bool, hardware: dict[str, str]
    ) -> Results:
        """The first stays up while the others come in groups. Those that do not fit run after."""
        self._hardware |= hardware
        subject, *waiting = contenders
        with ExitStack() as lasting:
            ours, groups, turns = self._start(subject, lasting), 0, self._load.turns()
            while together and waiting:
                with ExitStack() as stack:
                    if not (group := self._start_those_that_fit(waiting, stack)):
                        self._tell("No other arm fits in memory, so they run one after another")
                        break
                    groups, turns = groups + 1, self._load.turns(groups)
                    self._take([ours, *group], turns)
            if not groups:
                self._take([ours], turns)
        for contender in waiting:
            with ExitStack() as stack:
                self._take([self._start(contender, stack)], turns)
        return self._results(finished=True)

    def _start_those_that_fit(self, waiting: list[Contender], stack: ExitStack) -> list[_Started]:
        """Takes them off `waiting`."""
        group = []
        while waiting and another_fits([arm.memory_bytes for arm in self._arms], *memory_bytes()):
            try:
                group.append(self._start(waiting[0], stack))
            except NoRoomError:  # with options of its own, a peer may be the largest yet
                self._tell(f"{waiting[0].name} ran out of memory; it will start again with more")
                break
            group[-1].alternated = True
            del waiting[0]
        return group

    def _start(self, contender: Contender, stack: ExitStack) -> _Started:
        """The arm is left paused, as it is between its turns."""
        self._tell(f"Starting {contender.name}: {', '.join(contender.has)}")
        began = time.monotonic()
        try:
            server = stack.enter_context(serving(contender.launch()))
        except PacelineError as error:
            raise type(error)(f"{contender.name}: {error}") from None
        seconds = time.monotonic() - began
        endpoint = asyncio.run(warm_up(server.url, self._load.max_tokens))
        server.pause()
        name, k, has = contender.name, contender.k, contender.has
        self._arms.append(_Started(name, endpoint, k, has, server, seconds, server.memory_bytes()))
        return self._arms[-1]

    def _take(self, arms: Sequence[_Started], turns: Sequence[Turn]) -> None:
        for turn in turns:
            repeat = f"{turn.repeat % self._load.repeats + 1} of {self._load.repeats}"
            self._tell(f"Repeat {repeat}, {turn.workload} x {turn.level}")
            for arm in in_order(arms, turn.repeat, turn.place):
                phase = self._measure(arm, turn)
                arm.phases.append(phase)
                self._tell(f"  {arm.name}: {phase.output_tokens_per_second:.1f} tok/s")
            self._prompts.update(map(json.dumps, turn.prompts))
            self._save(self._results(finished=False))

    def _measure(self, arm: _Started, turn: Turn) -> Phase:
        if not arm.server:
            return asyncio.run(measure(arm.endpoint, turn, self._load.max_tokens))
        try:
            arm.server.resume()
            phase = asyncio.run(measure(arm.endpoint, turn, self._load.max_tokens))
        except PacelineError as error:
            raise PacelineError(f"{arm.name}: {error}") from None
        arm.server.pause()
        return phase

    def _results(self, finished: bool) -> Results:
        ours = self._arms[0]
        return Results(
            format="paceline-bench",
            version=2,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=ours.endpoint.model,
            max_tokens=self._load.max_tokens,
            versions=self._versions,
            hardware=self._hardware,
            arms=[arm.record() for arm in self._arms],
            finished=finished,
            reused_prompts=sum(phase.requests for phase in ours.phases) - len(self._prompts),
            salted=ours.endpoint.takes_salt,
        )
