"""The Autotuner's logic: pools the replicas of one release, and answers each with a plan."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from drafting.counts import Totals
from drafting.errors import PacelineError
from drafting.fleet.messages import Backup, Outlook, Pin, Replica, Reply, Report, Settings
from drafting.fleet.state_file import StateFile
from drafting.fleet.status import DrafterStatus, ReplicaStatus, Status
from drafting.fleet.windows import Activity, Evidence, Ledger
from drafting.plan import PROBE_STEPS, Plan
from drafting.remote.protocol import Endpoint
from drafting.step import Step
from drafting.tuner.explanation import Decision
from drafting.tuner.saved_state import Memory
from drafting.tuner.tuner import Tuner

logger = logging.getLogger(__name__)

_REPLAN_SECONDS = 0.2
STEPS_A_PLAN = 25
_SEPARATE_PROBE_STEPS = 6
"""A separate drafter needs a few steps to catch up, and to work ahead for the new K."""
_BACKUP_SECONDS = 2.0
"""Also the longest that a step waits to be learned from."""
_EXERCISE_SECONDS = 3.0
_SILENT_SECONDS = 5.0
"""A replica that has not reported for this long is no longer listed."""
_RETIRE_SECONDS = 3600.0
"""After this long, its totals join those of all that have gone, so memory stays bounded."""


@dataclass
class _Pool:
    tuner: Tuner
    plan: Plan
    pending: list[Step] = field(default_factory=list)
    planned_at: float = float("-inf")
    warm: bool = False
    outlook: Outlook = field(default_factory=Outlook)
    told: list[Decision] = field(default_factory=list)
    steps: int = 0

    def is_due(self, now: float) -> bool:
        """A plan takes milliseconds, which on a CPU are the model's. A young tuner learns much from
        every step, and an old one little."""
        enough = len(self.pending) >= min(STEPS_A_PLAN, self.steps // 10)
        return enough and now - self.planned_at >= _REPLAN_SECONDS

    def replan(self, now: float) -> None:
        if self.pending:
            steps, self.pending = self.pending, []
            self.steps += len(steps)
            self.tuner.observe(steps)
            self.plan, self.planned_at = self.tuner.plan(), now


@dataclass
class _Member:
    replica: Replica
    activity: Activity = field(default_factory=Activity)
    worked_at: float = float("-inf")
    backup: Backup | None = None


class Fleet:
    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        on_decision: Callable[[str, Decision], None] | None = None,
    ) -> None:
        self._on_decision = on_decision
        self._failed_at = 0.0
        self._settings = settings
        self._clock = clock
        self._id = uuid.uuid4().hex
        self._pin = Pin()
        self._pools: dict[str, _Pool] = {}
        self._members: dict[str, _Member] = {}
        self._totals: dict[str, Totals] = {}
        self._heard_at: dict[str, float] = {}
        self._retired = Totals()
        self._drafters: dict[str, tuple[float, Endpoint, DrafterStatus]] = {}
        self._backup: Backup | None = None
        self._backed_up_at = float("-inf")
        self._unsaved = False
        self._warned: set[str] = set()
        self._ledger = Ledger()
        self._exercise_until = float("-inf")
        self._open_file()

    def _open_file(self) -> None:
        self._file: StateFile | None = None
        if self._settings.state_path and self._settings.tuning:
            self._file = StateFile(self._settings.state_path, self._settings.identity)
            self._recall(self._file.load())
            self._log_warnings()

    def _configure(self, settings: Settings) -> None:
        """Take new settings, and keep what was learned."""
        changed, self._settings = settings != self._settings, settings
        if changed:
            memories = {name: pool.tuner.remember() for name, pool in self._pools.items()}
            self._pools = {}
            self._recall(memories)
            self._open_file()

    def report(self, report: Report) -> Reply:
        now, replica = self._clock(), report.replica
        if report.settings and report.settings.stamp > self._settings.stamp:
            self._configure(report.settings)
        if report.backup and report.backup.author != self._id:  # a slow call is no restart
            self._restore(report.backup)
        if report.pin.stamp > self._pin.stamp:
            self._pin = report.pin
        self._failed_at = max(self._failed_at, report.failed_at)
        member = self._members.setdefault(replica.id, _Member(replica))
        self._totals[replica.id], self._heard_at[replica.id] = report.totals, now
        if report.steps:
            member.activity.add(report.steps)
            member.worked_at = now
            self._ledger.add(now, report.steps)
            self._unsaved = True

        if self._settings.tuning and not replica.held:
            pool = self._pool(replica.hardware)
            pool.pending += report.steps
            if pool.is_due(now):
                pool.replan(now)
        if now - self._backed_up_at >= _BACKUP_SECONDS:
            self.save()
        backup = self._backup if self._backup is not member.backup else None
        member.backup = self._backup
        drafters = tuple(endpoint for endpoint, _ in self._live_drafters())
        known = self._pools.get(replica.hardware)
        outlook = replace(known.outlook if known else Outlook(), failed_at=self._failed_at)
        exercise = now < self._exercise_until
        return Reply(self._plan(replica), self._pin, backup, drafters, exercise, outlook)

    def evidence(self, seconds: float) -> Evidence:
        """That of the last `seconds`. If there is no traffic, asking makes replicas make some."""
        now = self._clock()
        working = any(now - m.worked_at < _EXERCISE_SECONDS for m in self._members.values())
        if not working:
            self._exercise_until = now + _EXERCISE_SECONDS
        return self._ledger.since(now - seconds)

    @property
    def current_pin(self) -> Pin:
        return self._pin

    def register(self, endpoint: Endpoint, status: DrafterStatus) -> None:
        """A separate drafter says where it is and how it fares."""
        self._drafters[endpoint.id] = (self._clock(), endpoint, status)

    def _live_drafters(self) -> list[tuple[Endpoint, DrafterStatus]]:
        since = self._clock() - _SILENT_SECONDS
        self._drafters = {name: entry for name, entry in self._drafters.items() if entry[0] > since}
        return [entry[1:] for entry in self._drafters.values()]

    def _plan(self, replica: Replica) -> Plan:
        if self._pin.k is not None and not replica.held:
            return Plan.fixed(self._pin.k)
        if replica.held or not self._settings.tuning:
            return Plan.fixed(self._settings.max_k)
        return self._pool(replica.hardware).plan

    def _pool(self, hardware: str) -> _Pool:
        if hardware not in self._pools:
            settings = self._settings
            steps = _SEPARATE_PROBE_STEPS if settings.placement == "separate" else PROBE_STEPS
            tuner = Tuner(settings.lengths, settings.max_time_per_token_ms, probe_steps=steps)
            self._pools[hardware] = _Pool(tuner, tuner.plan())
        return self._pools[hardware]

    def _recall(self, memories: dict[str, Memory]) -> None:
        for hardware, memory in memories.items():
            pool = self._pool(hardware)
            if not pool.warm and (memory.costs or memory.acceptance):
                pool.tuner.recall(memory)
                pool.plan, pool.warm = pool.tuner.plan(), True

    def _restore(self, backup: Backup) -> None:
        self._recall(backup.memories)
        self._retired = max(self._retired, backup.retired, key=lambda t: t.overall.rounds)
        for name in backup.totals.keys() - self._totals.keys():
            self._totals[name] = backup.totals[name]
            self._heard_at[name] = self._clock() - _SILENT_SECONDS
        self._unsaved = True

    def save(self) -> None:
        """Refresh the backup that replicas keep, and the state file."""
        self._backed_up_at = now = self._clock()
        for name in [name for name, at in self._heard_at.items() if now - at > _RETIRE_SECONDS]:
            self._retired += self._totals.pop(name)
            self._members.pop(name, None)
            del self._heard_at[name]
        if self._unsaved or self._backup is None:
            for pool in self._pools.values():
                pool.replan(now)
            memories = {name: pool.tuner.remember() for name, pool in self._pools.items()}
            self._backup = Backup(self._id, memories, dict(self._totals), self._retired)
            if self._file and self._unsaved:
                self._file.save(memories)
            self._unsaved = False
            self._log_warnings()
            self._review()

    def _review(self) -> None:
        for hardware, pool in self._pools.items():
            insight = pool.tuner.explain()
            pool.outlook = Outlook(insight.gain, insight.collapsed)
            for decision in insight.decisions:
                if self._on_decision and decision not in pool.told:
                    self._on_decision(hardware, decision)
            pool.told = insight.decisions

    def pin(self, k: int | None) -> None:
        largest = self._settings.max_k
        if k is not None and not 0 <= k <= largest:
            raise PacelineError(f"pinned is {k}; use a K from 0 to {largest}, or null to tune")
        if (held := self._held()) and k not in (None, largest):
            raise PacelineError(f"pinned is {k}, but {held}")
        self._pin = Pin(k, max(time.time(), self._pin.stamp + 1e-3))
        for member in self._members.values():
            member.activity = Activity()

    def _held(self) -> str | None:
        return next((m.replica.held for m in self._members.values() if m.replica.held), None)

    def _warnings(self) -> list[str]:
        found = [text for pool in self._pools.values() for text in pool.tuner.warnings()]
        found += filter(None, [self._held(), self._file.warning if self._file else None])
        return list(dict.fromkeys(found))

    def _log_warnings(self) -> None:
        current = set(self._warnings())
        for warning in current - self._warned:
            logger.warning(warning)
        self._warned = current

    def status(self) -> Status:
        now, settings = self._clock(), self._settings
        live = [
            m for name, m in self._members.items() if now - self._heard_at[name] < _SILENT_SECONDS
        ]
        latest = max((member.worked_at for member in live), default=0.0)
        totals = sum(self._totals.values(), self._retired)
        overall = totals.overall
        return Status(
            method=settings.method,
            placement=settings.placement,
            k=self._k_in_use([m for m in live if m.worked_at >= latest - _SILENT_SECONDS]),
            pinned=self._pin.k,
            max_k=settings.max_k,
            lengths=list(settings.lengths),
            held=self._held(),
            autotuner="tuning" if settings.tuning else "off",
            drafted_tokens=sum(overall.drafted),
            accepted_tokens=sum(overall.accepted),
            mean_accepted_length=overall.mean_accepted_length,
            acceptance_by_position=overall.acceptance_by_position,
            by_k=totals.by_k,
            replicas=[self._describe(member, now) for member in live],
            drafters=[status for _, status in self._live_drafters()],
            tuners={n: pool.tuner.explain() for n, pool in self._pools.items() if settings.tuning},
            warnings=self._warnings(),
        )

    def _k_in_use(self, members: list[_Member]) -> int:
        used = sum((member.activity.steps_by_k() for member in members), Counter[int]())
        if self._pin.k is not None:
            return self._pin.k
        if used:
            return used.most_common(1)[0][0]
        return self._plan(members[0].replica).best(1) if members else self._settings.max_k

    def _describe(self, member: _Member, now: float) -> ReplicaStatus:
        working = now - member.worked_at < _SILENT_SECONDS
        overall = self._totals[member.replica.id].overall
        return ReplicaStatus(
            id=member.replica.id,
            node=member.replica.node,
            release=member.replica.release,
            hardware=member.replica.hardware,
            k=self._k_in_use([member]),
            batch_size=member.activity.batch_size() if working else 0,
            tokens_per_second=member.activity.tokens_per_second() if working else 0,
            drafted_tokens=sum(overall.drafted),
            accepted_tokens=sum(overall.accepted),
        )
