"""The Autotuner's logic: pools the replicas of one release, and answers each with a plan."""

import logging
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace

from drafting.fleet.backup import Backups
from drafting.fleet.drafters import Drafters, can_borrow
from drafting.fleet.failures import Failures
from drafting.fleet.gain.estimate import Gain
from drafting.fleet.gain.gains import Gains
from drafting.fleet.measuring import exercise_for, why_drafts_lack
from drafting.fleet.members import Members
from drafting.fleet.messages import Backup, Outlook, Pin, Replica, Reply, Report, Settings, Sync
from drafting.fleet.pins import fixed_k, later, next_pin
from drafting.fleet.state_store import Owner
from drafting.fleet.status import DrafterStatus, Status, describe, describe_gain
from drafting.fleet.tuners import Tuners
from drafting.fleet.windows import Evidence, Ledger
from drafting.remote.protocol import Endpoint
from drafting.sources.history import Answer, AnswerLog
from drafting.tuner.explanation import Decision

logger = logging.getLogger(__name__)


class Fleet:
    """An exception in learning leaves the last plan in force. Pins, totals and drafters go on."""

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        on_decision: Callable[[str, Decision], None] | None = None,
        owner: Owner | None = None,
    ) -> None:
        self._clock, self._on_decision = clock, on_decision
        self._id = uuid.uuid4().hex
        self.current_pin = Pin()
        self.failures = Failures(logger, clock=clock)
        self._failed_at = 0.0
        self._members, self._drafters = Members(), Drafters()
        self._ledger, self._backups = Ledger(), Backups(owner or Owner())
        self._tuners = Tuners(settings, {})
        with self.failures.survived():
            self._tuners.recall(self._backups.open(settings))
        self._gains = Gains(clock)
        self._answers = AnswerLog()
        self._warned: set[str] = set()
        self._log_warnings()

    def report(self, report: Report) -> Reply:
        now, replica, steps = self._clock(), report.replica, report.steps
        if report.sync:
            self._sync(report.sync)
        member = self._members.hear(report, now)
        settings = self._tuners.settings
        k = fixed_k(settings, self.current_pin, replica.held)
        self._ledger.add(now, steps, k)
        self._gains.add(replica, steps, settings, k)
        exercise = exercise_for(settings, k, self._ledger.is_insisted_on(now))
        with self.failures.survived():
            self._tuners.learn(replica, steps, now)
        self._backups.stale |= any(not step.canned for step in steps)
        if self._backups.is_due(now):
            with self.failures.survived():
                self.save()
        return Reply(
            plan=self._tuners.plan(replica, self.current_pin),
            pin=self.current_pin,
            backup=Backup(self._id, self._members.totals, self._backups.news_for(member)),
            drafters=self._drafters.endpoints(now),
            exercise=exercise if self._ledger.wants_traffic(now) else None,
            outlook=self._outlook(replica),
        )

    def _outlook(self, replica: Replica) -> Outlook:
        outlook, failing = self._tuners.outlook(replica.hardware), bool(self.failures.warnings())
        if isinstance(gain := self._gain(replica), Gain):
            outlook = replace(outlook, gain=gain.value, gain_interval=(gain.low, gain.high))
        return replace(outlook, failed_at=self._failed_at, failing=failing)

    def _gain(self, replica: Replica) -> Gain | str:
        settings = self._tuners.settings
        k = fixed_k(settings, self.current_pin, replica.held)
        return self._gains.read(replica, settings, k)

    def _sync(self, sync: Sync) -> None:
        if sync.settings.stamp > self._tuners.settings.stamp:
            self._configure(sync.settings)
        if sync.backup.author not in ("", self._id):  # a slow call is no restart
            self._members.inherit(sync.backup.totals)
            with self.failures.survived():
                self._tuners.recall(sync.backup.memories)
            self._backups.stale = True
        self.current_pin = later(self.current_pin, sync.pin)
        self._failed_at = max(self._failed_at, sync.failed_at)

    def _configure(self, settings: Settings) -> None:
        """Take new settings, and keep what was learned."""
        if settings != self._tuners.settings:
            previous, self._tuners = self._tuners, Tuners(settings, {})
            with self.failures.survived():
                saved = self._backups.open(settings)
                self._tuners.recall(previous.remember())
                self._tuners.recall(saved)
            self._log_warnings()
        self._tuners.settings = settings  # for its stamp

    def save(self) -> None:
        """Refresh the backup that replicas keep, and the state file."""
        now = self._clock()
        with self.failures.survived():
            self._tuners.flush(now)
            self._backups.save(self._tuners.remember(), now)
        self._answers.keep_readers(self._members.forget_the_departed(now))
        self._log_warnings()
        for hardware, decision in self._tuners.review():
            if self._on_decision:
                self._on_decision(hardware, decision)

    def share(self, replica: str, answers: list[Answer]) -> list[Answer]:
        """Take a replica's new answers, and give it the next of the others'."""
        self._answers.write(replica, answers)
        return self._answers.read(replica)

    def register(self, endpoint: Endpoint, status: DrafterStatus) -> None:
        """A separate drafter says where it is and how it fares."""
        self._drafters.register(endpoint, status, self._clock())

    def borrow(self, endpoint: Endpoint, identity: Mapping[str, str]) -> bool:
        """Another release's drafter offers itself. Returns whether any target here will dial it."""
        now = self._clock()
        if suits := can_borrow(self._tuners.settings.identity, identity):
            self._drafters.borrow(endpoint, now)
        return suits and bool(self._members.live(now))

    def evidence(self, seconds: float, insist: bool = False) -> Evidence:
        """That of the last `seconds`. Asking has replicas answer the canned prompts if there is no
        traffic, and insisting even if there is."""
        now = self._clock()
        replicas = len(self._members.live(now))
        lack = why_drafts_lack(self._ledger, now - seconds, replicas, self.current_pin.k)
        return replace(self._ledger.ask(now, seconds, insist), lack=lack)

    def pin(self, k: int | None) -> None:
        max_k = self._tuners.settings.max_k
        self.current_pin = next_pin(k, self.current_pin, max_k, self._members.held())
        self._members.forget_activity()

    def status(self) -> Status:
        now = self._clock()
        live, totals = self._members.live(now), self._members.totals
        status = describe(self._tuners, self.current_pin, live, totals, now)
        status.drafters = [drafter.status for drafter in self._drafters.live(now)]
        status.gains = {m.replica.hardware: describe_gain(self._gain(m.replica)) for m in live}
        with self.failures.survived():
            status.tuners = self._tuners.explain()
        status.warnings = self._warnings()
        if failures := self.failures.warnings():
            status.autotuner, status.warnings = "failing", failures + status.warnings
        return status

    def _warnings(self) -> list[str]:
        found = [*self._tuners.warnings(), self._members.held(), self._backups.warning]
        for member in self._members.live(self._clock()):
            found += member.warnings(self._tuners.settings, self.current_pin)
        return list(dict.fromkeys(filter(None, found)))

    def _log_warnings(self) -> None:
        current = set(self._warnings())
        for warning in current - self._warned:
            logger.warning(warning)
        self._warned = current
