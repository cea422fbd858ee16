"""The replicas that report to a fleet, and their running totals."""

from dataclasses import dataclass, field

from drafting.counts import Totals
from drafting.fleet.messages import Replica, Report
from drafting.fleet.windows import Activity

SILENT_SECONDS = 5.0
"""A replica that has not reported for this long is no longer listed."""
_FORGET_SECONDS = 3600.0


@dataclass
class Member:
    replica: Replica
    totals: Totals = field(default_factory=Totals)
    activity: Activity = field(default_factory=Activity)
    heard_at: float = float("-inf")
    worked_at: float = float("-inf")
    backup_serial: int = 0
    """Of the latest memories that it was sent."""


class Members:
    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        self._inherited = self._counted = Totals()

    @property
    def totals(self) -> Totals:
        """Those of every replica that there has been."""
        return self._inherited + self._counted

    def inherit(self, totals: Totals) -> None:
        """From a previous Autotuner, whose last reply had the largest. Steps that it counted
        for a replica that never got its answers may be counted again."""
        self._inherited = max(self._inherited, totals, key=lambda some: some.overall.rounds)

    def hear(self, report: Report, now: float) -> Member:
        replica, sync = report.replica, report.sync
        if replica.id not in self._members:
            self._members[replica.id] = Member(replica, sync.acknowledged if sync else Totals())
        member = self._members[replica.id]
        # A sync also brings what failed calls have lost, and not again what slow ones have brought.
        news = sync.totals - member.totals if sync else Totals.of(report.steps)
        member.totals += news
        self._counted += news
        member.heard_at = now
        if report.steps:
            member.activity.add(report.steps)
            member.worked_at = now
        return member

    def live(self, now: float) -> list[Member]:
        return [m for m in self._members.values() if now - m.heard_at < SILENT_SECONDS]

    def held(self) -> str | None:
        return next((m.replica.held for m in self._members.values() if m.replica.held), None)

    def forget_activity(self) -> None:
        for member in self._members.values():
            member.activity = Activity()

    def forget_the_departed(self, now: float) -> list[str]:
        """Returns those that are left."""
        members = self._members.items()
        self._members = {name: m for name, m in members if now - m.heard_at < _FORGET_SECONDS}
        return list(self._members)
