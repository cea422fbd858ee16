"""A tuner for each kind of hardware in a fleet, fed by all the replicas on it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from drafting.fleet.messages import Outlook, Pin, Replica, Settings
from drafting.fleet.pins import fixed_k
from drafting.plan import PROBE_STEPS, Plan
from drafting.step import Step
from drafting.tuner import Tuner
from drafting.tuner.explanation import Decision, Explanation
from drafting.tuner.saved_state import Memory

STEPS_A_PLAN = 25
_REPLAN_SECONDS = 0.2
_SEPARATE_PROBE_STEPS = 6
"""A separate drafter needs a few steps to catch up, and to work ahead for the new K."""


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
    reach: dict[int, int] = field(default_factory=dict)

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


class Tuners:
    def __init__(self, settings: Settings, memories: Mapping[str, Memory]) -> None:
        self.settings = settings
        self._pools: dict[str, _Pool] = {}
        self.recall(memories)

    def _pool(self, hardware: str) -> _Pool:
        if hardware not in self._pools:
            settings = self.settings
            steps = _SEPARATE_PROBE_STEPS if settings.placement == "separate" else PROBE_STEPS
            has_drafter = settings.method != "lookup"
            tuner = Tuner(
                settings.lengths if has_drafter else settings.lengths[-1:],
                settings.max_time_per_token_ms,
                probe_steps=steps,
                priced=len(settings.lengths) > 1,  # a single K on offer is a fixed K
                has_drafter=has_drafter,
            )
            self._pools[hardware] = _Pool(tuner, tuner.plan())
        return self._pools[hardware]

    def _pool_of(self, replica: Replica) -> _Pool:
        """Its plan keeps within the graphs of all replicas, which may have started differently."""
        pool = self._pool(replica.hardware)
        if less := {k: most for k, most in replica.reach if most < pool.reach.get(k, most + 1)}:
            pool.reach |= less
            pool.tuner.keep_within(pool.reach)
            pool.plan = pool.tuner.plan()
        return pool

    def learn(self, replica: Replica, steps: list[Step], now: float) -> None:
        if self.settings.tuning and not replica.held:
            pool = self._pool_of(replica)
            pool.pending += (step for step in steps if not step.canned and not step.disturbed)
            if pool.is_due(now):
                pool.replan(now)

    def flush(self, now: float) -> None:
        """Learn from the steps that are waiting for more."""
        for pool in self._pools.values():
            pool.replan(now)

    def plan(self, replica: Replica, pin: Pin) -> Plan:
        k = fixed_k(self.settings, pin, replica.held)
        return self._pool_of(replica).plan if k is None else Plan.fixed(k)

    def remember(self) -> dict[str, Memory]:
        return {hardware: pool.tuner.remember() for hardware, pool in self._pools.items()}

    def recall(self, memories: Mapping[str, Memory]) -> None:
        """Each tuner takes only the first that it is given."""
        for hardware, memory in memories.items():
            pool = self._pool(hardware)
            if not pool.warm and (memory.costs or memory.acceptance):
                pool.tuner.recall(memory)
                pool.plan, pool.warm = pool.tuner.plan(), True

    def review(self) -> Iterator[tuple[str, Decision]]:
        """Refresh each outlook, and give the decisions since the last call, by hardware."""
        for hardware, pool in self._pools.items():
            explanation = pool.tuner.explain()
            pool.outlook = Outlook(collapsed=explanation.collapsed)
            yield from ((hardware, new) for new in explanation.decisions if new not in pool.told)
            pool.told = explanation.decisions

    def outlook(self, hardware: str) -> Outlook:
        return self._pools[hardware].outlook if hardware in self._pools else Outlook()

    def explain(self) -> dict[str, Explanation]:
        pools = self._pools if self.settings.tuning else {}
        return {hardware: pool.tuner.explain() for hardware, pool in pools.items()}

    def warnings(self) -> list[str]:
        return [text for pool in self._pools.values() for text in pool.tuner.warnings()]
