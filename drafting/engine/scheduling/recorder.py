"""Follows a plan inside an engine, and turns what the scheduler sees into steps."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from drafting.plan import PROBE_STEPS, Plan
from drafting.step import Delivery, Mix, Step

# Steps wait here for their replica to fetch them. If it never does, the oldest are dropped.
_BACKLOG = 4096
# So many steps after a canned one may verify its K, or hold the drafter's catching up for it.
_CANNED_WAKE = 2


class DeviceSeconds(NamedTuple):
    """Until a step's tokens were sampled, by the device's own clock."""

    since_last_step: float
    since_launch: float


class Recorder:
    """Steps are `scheduled` and `finished` in the same order, but several may be in flight.

    The K chosen for a step is drafted at its end and verified in the next. A step's time runs from
    the previous result to its own, so it holds one verification and one drafting. It is a K's
    cost, with that of any prompts, only if all that it may hold had that K.

    By a device's clock it holds the making and the verifying of the same drafts. But the first
    step at a K also holds the drafter's catching up, and overlaps a verification of another size.

    By this process's clock it holds the step's own drafting, or the previous step's where results
    overtake the drafter. If this process `launches` the steps, it holds the next one's launch too.
    """

    def __init__(
        self, k: int, clock: Callable[[], float] = time.perf_counter, launches: bool = False
    ) -> None:
        self.fleet_plan = Plan.fixed(k)
        self.canned_plan: Plan | None = None
        """While the engine has canned requests alone."""
        self._clock, self._launches = clock, launches
        self._steps: deque[Step] = deque(maxlen=_BACKLOG)
        self._in_flight: deque[int] = deque()  # the K that each of them drafts
        self.drafted_k = k
        self._verified_k: int | None = None  # by the last step, unless the engine has idled since
        self._launched_ahead = 0
        self._late_prefill = 0
        self._waited, self._stalls = 0.0, 0
        self._delivery: Delivery | None = None
        self._borrowed = False
        self._since_canned = _CANNED_WAKE
        self._busy_since: float | None = None

    @property
    def plan(self) -> Plan:
        return self.canned_plan or self.fleet_plan

    def follow(self, plan: Plan) -> None:
        plan.resume(self.fleet_plan)
        if self._launched_ahead:  # or no step of a probe could be timed
            plan.probe_steps = max(plan.probe_steps, PROBE_STEPS + self._launched_ahead)
        self.fleet_plan = plan

    @property
    def is_busy(self) -> bool:
        return self._busy_since is not None

    def scheduled(self, k: int) -> None:
        self._in_flight.append(k)
        if self._busy_since is None:
            self._busy_since = self._clock()

    def finished(
        self,
        accepted: Sequence[int],
        drafted: Sequence[int],
        prefill_tokens: int,
        context_tokens: int,
        mix: Mix | None = None,
        on_device: DeviceSeconds | None = None,
        canned: bool = False,
    ) -> Step:
        now = self._clock()
        seconds = 0.0 if self._busy_since is None else now - self._busy_since
        next_k = self._in_flight.popleft()
        # A request that sat out the previous step brings drafts made at an earlier K.
        k = self.drafted_k if mix else max(self.drafted_k, max(drafted, default=0))
        if not on_device:
            ahead = self._in_flight if self._launches else ()
            self._launched_ahead = max(self._launched_ahead, len(ahead))
            held = {next_k, *ahead}
        elif self._verified_k is None:
            seconds, held = on_device.since_launch, {k}
        else:
            seconds, held = on_device.since_last_step, {self._verified_k}
        mixed = held | {self.drafted_k} != {k}
        counts = bytes(accepted), bytes(drafted), prefill_tokens, context_tokens
        delays = self._waited, self._stalls, self._late_prefill
        marks = self._borrowed, canned, not canned and self._since_canned < _CANNED_WAKE
        step = Step(k, seconds, *counts, mixed, *delays, mix, self._delivery, *marks)
        self._since_canned, self._borrowed = 0 if canned else self._since_canned + 1, False
        self._steps.append(step)
        self._waited, self._stalls, self._delivery = 0.0, 0, None
        self._verified_k, self.drafted_k = self.drafted_k, next_k
        self._late_prefill = prefill_tokens if self._in_flight or on_device else 0
        self._busy_since = now
        return step

    def also_canned(self, accepted: Sequence[int], drafted: Sequence[int], mix: Mix | None) -> None:
        """The users' step that has just finished had these canned requests in its batch."""
        users = self._steps[-1] = replace(self._steps[-1], disturbed=True)
        k = users.k if mix else max([users.k, *drafted])
        rows = bytes(accepted), bytes(drafted)
        step = Step(k, users.seconds, *rows, mix=mix, delivery=users.delivery)
        self._steps.append(replace(step, borrowed=users.borrowed, canned=True, disturbed=True))
        self._since_canned = 0

    def drafted(self, passes: int, seconds: float) -> None:
        """The drafter has run after the last step's result, and belongs to that step's time."""
        now = self._clock()
        if self._steps and self._busy_since is not None and (step := self._steps[-1]).mix:
            mix = replace(step.mix, passes=passes, drafting_seconds=seconds)
            self._steps[-1] = replace(step, seconds=step.seconds + now - self._busy_since, mix=mix)
            self._busy_since = now

    def waited_for_drafters(self, seconds: float, stalls: int) -> None:
        self._waited += seconds
        self._stalls += stalls

    def wanted_drafts(self, delivery: Delivery, borrowed: bool = False) -> None:
        self._delivery, self._borrowed = delivery, borrowed

    def drafted_nothing(self) -> None:
        """No drafter was asked after the last step, so the next says nothing about its K."""
        self.drafted_k = 0

    def idle(self) -> None:
        """The engine has run out of requests: the wait for the next is no part of a step."""
        if not self._in_flight:
            self._busy_since = self._verified_k = None
            self._late_prefill = 0

    def take(self) -> list[Step]:
        steps = list(self._steps)
        self._steps.clear()
        return steps
