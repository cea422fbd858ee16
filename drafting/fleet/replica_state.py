"""What one replica knows of its fleet, and owes it. `ControlLoop` carries the messages."""

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from drafting.counts import Totals, first_drafts
from drafting.fleet.failures import failure_warning
from drafting.fleet.members import SILENT_SECONDS, Member
from drafting.fleet.messages import Backup, Outlook, Pin, Replica, Reply, Report, Settings, Sync
from drafting.fleet.pins import later
from drafting.fleet.status import Status, describe
from drafting.fleet.tuners import Tuners
from drafting.fleet.windows import Activity
from drafting.plan import Plan
from drafting.step import Step

_UNREACHABLE = (
    "The Autotuner does not answer. Replicas keep their last plan until Serve restarts it."
)
_ALONE = "This is one replica's view."


class ReplicaState:
    """Each `report` is followed by `receive` or `disconnect`, before the next."""

    def __init__(
        self, replica: Replica, settings: Settings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.connected = False
        self.failure: str | None = None
        """The exception inside the Autotuner, if that is why it is not connected."""
        self.pin, self.outlook = Pin(), Outlook()
        self.k = settings.max_k
        """That of most recent steps."""
        self.waited, self.stalls, self.canned_drafts = 0.0, 0, 0
        self._own, self._clock = Member(replica), clock
        self._backup = Backup()
        self._steps: list[Step] = []
        self._sent = self._acknowledged = Totals()
        self.configure(settings)

    @property
    def totals(self) -> Totals:
        return self._own.totals

    def configure(self, settings: Settings) -> None:
        self._settings, self._has_news = replace(settings, stamp=time.time()), True

    def note_failure(self) -> None:
        self.outlook, self._has_news = replace(self.outlook, failed_at=time.time()), True

    def inherit(self, pins: Iterable[Pin]) -> None:
        """The latest of other releases' pins that this one can follow."""
        for pin in pins:
            if (pin.k or 0) <= self._settings.max_k:
                self.pin = later(self.pin, pin)

    def add(self, steps: list[Step]) -> None:
        own = self._own
        own.totals += Totals.of(steps)
        own.add(steps, self._clock())
        self.k = next((k for k, _ in own.activity.steps_by_k().most_common(1)), self.k)
        self.waited += sum(step.waited for step in steps if not step.canned)
        self.stalls += sum(step.stalls for step in steps if not step.canned)
        self.canned_drafts += first_drafts(s for s in steps if s.canned).drafted_tokens
        self._steps += steps

    def report(self) -> Report:
        sync = None
        # After a long silence, the Autotuner may have forgotten this replica.
        if self._has_news or self._clock() - self._own.heard_at > SILENT_SECONDS:
            counts = self.totals, self._acknowledged
            sync = Sync(self._settings, self.pin, self._backup, *counts, self.outlook.failed_at)
        steps, self._steps, self._sent, self._has_news = self._steps, [], self.totals, False
        return Report(self._own.replica, steps, sync)

    def receive(self, reply: Reply) -> None:
        self.connected, self.failure, self._acknowledged = True, None, self._sent
        self._own.heard_at = self._clock()
        if reply.pin != self.pin:
            self.pin, self._own.activity = reply.pin, Activity()
        memories = reply.backup.memories or self._backup.memories
        self._backup = replace(reply.backup, memories=memories)
        failed_at = max(reply.outlook.failed_at, self.outlook.failed_at)
        self.outlook = replace(reply.outlook, failed_at=failed_at)

    def disconnect(self, failure: str | None = None) -> None:
        """A call has failed. If the Autotuner restarts, it needs its state back."""
        self.connected, self.failure, self._has_news = False, failure, True
        self.outlook = replace(self.outlook, gain=None, gain_interval=None)  # nobody measures it

    def plan_alone(self) -> Plan:
        """For a replica that starts while the Autotuner is away."""
        return Tuners(self._settings, {}).plan(self._own.replica, self.pin)

    def status_alone(self, failure: str | None = None) -> Status:
        """`failure` is that of asking the Autotuner for its own."""
        tuners, held = Tuners(self._settings, {}), self._own.replica.held
        explained = {}
        with contextlib.suppress(Exception):  # these memories may be what the Autotuner fails on
            tuners.recall(self._backup.memories)
            explained = tuners.explain()
        totals = self._backup.totals + (self.totals - self._acknowledged)
        status = describe(tuners, self.pin, [self._own], totals, self._clock())
        failure = failure or self.failure
        status.autotuner, status.tuners = "failing" if failure else "unreachable", explained
        status.warnings = [
            *tuners.warnings(),
            *filter(None, [held]),
            *self._own.warnings(self._settings, self.pin),
            f"{failure_warning(failure) if failure else _UNREACHABLE} {_ALONE}",
        ]
        return status
