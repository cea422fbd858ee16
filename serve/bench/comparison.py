"""Runs a benchmark: brings arms up as memory allows, and gives each its turns."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from drafting.engine.cpu.memory import memory_bytes
from drafting.errors import PacelineError
from serve.bench import machine
from serve.bench.arms import Contender
from serve.bench.driver import measure, warm_up
from serve.bench.interrupts import interrupts
from serve.bench.load import Endpoint, Load, Turn
from serve.bench.omissions import file_notes, has_made_up_text, model_notes
from serve.bench.pins import Pins
from serve.bench.results import Arm, Kind, Phase, Results, level_name
from serve.bench.schedule import another_fits, in_order
from serve.bench.server import NoRoomError, Server, serving
from serve.bench.verdict import verdict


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
    pinned: Callable[[], AbstractContextManager[None]] = nullcontext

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
        self._kind: Kind = "vllm"
        self._taken: dict[int, Turn] = {}
        self._notes: list[str] = []
        self._note(file_notes(load))
        self._has_made_up_text = has_made_up_text(load)
        if waits := [turn.arrivals[-1] for turn in load.turns() if turn.arrivals]:
            tell(f"Each arm's requests will arrive over {timedelta(seconds=round(sum(waits)))}")

    def of_endpoint(self, url: str, *rivals: str) -> Results:
        self._kind = "rivals"
        for each in (url, *rivals):
            self._arms.append(_Started(each if rivals else "endpoint", self._warm_up(each)))
            self._arms[-1].alternated = len(self._arms) > 1
        self._take(self._arms, self._load.turns())
        return self._results(finished=True)

    def of_pins(self, url: str, lengths: Sequence[int | None]) -> Results:
        """The subject is first in `lengths`, where None is the deployment's own choice."""
        self._kind, pins = "pins", Pins(url, lengths)
        self._tell("K will be pinned in turns, for every client of this deployment")
        with pins.restored():
            for k in lengths:
                with pins.pinned(k):
                    arm = _Started("auto" if k is None else f"K={k}", self._warm_up(url), k)
                arm.has, arm.pinned = pins.has(k), partial(pins.pinned, k)
                arm.alternated = bool(self._arms)
                self._arms.append(arm)
            self._take(self._arms, self._load.turns())
        return self._results(finished=True)

    def of_arms(
        self,
        contenders: Sequence[Contender],
        together: bool,
        hardware: dict[str, str],
        kind: Kind = "vllm",
    ) -> Results:
        """The first stays up while the others come in groups. Those that do not fit run after."""
        self._kind, self._hardware = kind, self._hardware | hardware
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
        endpoint = self._warm_up(server.url)
        server.pause()
        name, k, has = contender.name, contender.k, contender.has
        self._arms.append(_Started(name, endpoint, k, has, server, seconds, server.memory_bytes()))
        return self._arms[-1]

    def _warm_up(self, url: str) -> Endpoint:
        endpoint = interrupts.run(warm_up(url, self._load))
        self._note(model_notes(self._load, endpoint))
        return endpoint

    def _note(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._tell(note)

    def _take(self, arms: Sequence[_Started], turns: Sequence[Turn]) -> None:
        for turn in turns:
            repeat = f"{turn.repeat % self._load.repeats + 1} of {self._load.repeats}"
            self._tell(f"Repeat {repeat}, {turn.workload} at {level_name(turn.level)}")
            for arm in in_order(arms, turn.repeat, turn.place):
                phase = self._measure(arm, turn)
                arm.phases.append(phase)
                self._tell(
                    f"  {arm.name}: {phase.speed:.1f} tok/s{' a request' * bool(phase.pace)}"
                )
            self._taken[turn.number] = turn
            self._save(self._results(finished=False))

    def _measure(self, arm: _Started, turn: Turn) -> Phase:
        if not arm.server:
            with arm.pinned():
                return interrupts.run(measure(arm.endpoint, turn, self._load))
        try:
            arm.server.resume()
            phase = interrupts.run(measure(arm.endpoint, turn, self._load))
        except PacelineError as error:
            raise PacelineError(f"{arm.name}: {error}") from None
        arm.server.pause()
        return phase

    def _results(self, finished: bool) -> Results:
        ours = self._arms[0]
        sent = [prompt for turn in self._taken.values() for prompt in turn.identities]
        results = Results(
            format="paceline-bench",
            version=3,
            kind=self._kind,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=ours.endpoint.model,
            max_tokens=self._load.max_tokens,
            versions=self._versions,
            hardware=self._hardware,
            arms=[arm.record() for arm in self._arms],
            finished=finished,
            reused_prompts=len(sent) - len(set(sent)),
            salted=ours.endpoint.takes_salt,
            notes=self._notes,
            made_up_text=self._has_made_up_text,
        )
        results.verdict = verdict(results)
        return results
