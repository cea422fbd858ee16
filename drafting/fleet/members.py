"""The replicas that report to a fleet, and their running totals."""

from dataclasses import dataclass, field

from drafting.counts import Totals
from drafting.fleet.deliveries import Deliveries
from drafting.fleet.messages import Pin, Replica, Report, Settings
from drafting.fleet.pins import fixed_k
from drafting.fleet.windows import Activity
from drafting.step import Step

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
    deliveries: Deliveries = field(default_factory=Deliveries)

    def add(self, steps: list[Step], now: float) -> None:
        if users := [step for step in steps if not step.canned]:
            self.activity.add(users)
            self.deliveries.add(users)
            self.worked_at = now

    def warnings(self, settings: Settings, pin: Pin) -> list[str]:
        undrafted = None if pin.k == 0 else self.deliveries.warning(self.replica.node)
        found = undrafted, self._untested(settings), self._beyond_graphs(settings, pin)
        return [text for text in found if text]

    def _beyond_graphs(self, settings: Settings, pin: Pin) -> str | None:
        """A tuner keeps within the graphs by itself, unless it is offered no K that has any."""
        fixed, reach = fixed_k(settings, pin, self.replica.held), dict(self.replica.reach)
        lengths = [k for k in settings.lengths if k] if fixed is None else [fixed]
        if not lengths or not reach.keys() >= {*lengths}:
            return None
        k = max(lengths, key=reach.__getitem__)
        if self.activity.batch_size() <= reach[k]:
            return None
        return (
            f"K={k} has full graphs only for batches of up to {reach[k]}, so larger ones are "
            f"slower. Restart the replicas with `autotune.lengths: [{k}]` to capture it for all."
        )

    def _untested(self, settings: Settings) -> str | None:
        if not (test := self.replica.self_test):
            return None
        offered = {settings.max_k, *(() if self.replica.held else settings.lengths)}
        if not (untested := sorted(offered - {*test.lengths})):
            return None
        part = f" at K={', '.join(map(str, untested))}" if test.lengths else ""
        why = test.skipped or "autotune.lengths has grown since the replica started"
        cure = " Prove its tokens with `paceline verify`." if test.lengths else ""
        return f"The self-test was skipped{part}: {why}.{cure}"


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
        member.add(report.steps, now)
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
