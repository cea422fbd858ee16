"""What replicas and their Autotuner tell each other."""

from dataclasses import dataclass, field

from drafting.counts import Totals
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from drafting.step import Step
from drafting.tuner.saved_state import Memory


@dataclass(frozen=True)
class Settings:
    method: str | None = None
    placement: str | None = None
    max_k: int = 0
    lengths: tuple[int, ...] = (0,)
    tuning: bool = False
    max_time_per_token_ms: float | None = None
    state_path: str | None = None
    identity: dict[str, str] = field(default_factory=dict)
    stamp: float = field(default=0.0, compare=False)
    """When a replica was given them. The latest win."""


@dataclass(frozen=True)
class Pin:
    k: int | None = None
    stamp: float = 0.0
    """The later stamp wins, so that replicas can restore the pin in a restarted Autotuner."""


@dataclass(frozen=True)
class SelfTest:
    """What a replica proved as it started. One that fails does not start."""

    lengths: tuple[int, ...] = ()
    """The K values at which it verified drafts, and gave the target's own tokens."""
    skipped: str | None = None
    """Why it did not run, or not at every K that it was asked for."""


@dataclass(frozen=True)
class Replica:
    id: str
    node: str
    hardware: str
    held: str | None = None
    release: str = ""
    self_test: SelfTest | None = None
    reach: tuple[tuple[int, int], ...] = ()
    """The K values whose graphs stop short of a full batch, each with its largest batch."""


@dataclass(frozen=True)
class Backup:
    """The Autotuner's state, which replicas keep for it. Its size does not depend on theirs."""

    author: str = ""
    totals: Totals = field(default_factory=Totals)
    """The whole fleet's."""
    memories: dict[str, Memory] = field(default_factory=dict)
    """By hardware. A reply leaves them out unless they are new to its replica."""


@dataclass(frozen=True)
class Sync:
    """What a replica knows and its Autotuner may not: sent at first, after a failed call, and when
    it changes."""

    settings: Settings
    pin: Pin
    backup: Backup
    totals: Totals
    """The replica's own, this report's steps included."""
    acknowledged: Totals
    """The part of them that `backup.totals` holds."""
    failed_at: float


@dataclass(frozen=True)
class Report:
    replica: Replica
    steps: list[Step]
    sync: Sync | None = None


@dataclass(frozen=True)
class Outlook:
    """What the Autotuner knows and a replica's metrics show."""

    gain: float | None = None
    collapsed: bool = False
    failed_at: float = 0.0
    """When an engine last failed, by the calendar."""
    failing: bool = False
    """Whether the Autotuner has lately met an exception."""
    gain_interval: tuple[float, float] | None = None
    """Of a measured `gain`. An earlier release sends none, and its `gain` is a prediction."""


@dataclass(frozen=True)
class Exercise:
    """A rollout needs a replica to answer the canned prompts."""

    lengths: tuple[int, ...]
    """Once at each K. The first drafts, if the release can."""
    at_start: bool = False
    """Even before it takes traffic."""
    amid_traffic: bool = False
    """Even beside users' requests."""


@dataclass(frozen=True)
class Reply:
    plan: Plan
    pin: Pin
    backup: Backup
    drafters: tuple[Endpoint, ...]
    exercise: Exercise | None
    outlook: Outlook
