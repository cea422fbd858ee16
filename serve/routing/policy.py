"""Ranks replicas for a request. Load sets the bounds, and within them the cache decides."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from serve.routing.prompts import Prompt

_PREFIXES = 65_536
"""For each replica: those of about 500 conversations of 8,000 tokens."""
_OVER_OTHERS = 1.25


@dataclass(frozen=True)
class Load:
    active: int = 0
    """Requests running, queued or on their way."""
    recent: float = 0.0
    """Requests of the last minutes, the older counting for less."""
    recent_bytes: float = 0.0
    """Their prompts. Each takes time to read, and pushes another out of the cache."""


@dataclass(eq=False)
class Holdings:
    """What a router knows of one replica."""

    max_num_seqs: int
    load: Load = Load()
    claiming: int = 0
    """This router's requests that `load` does not count yet."""
    _forks: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """For each prefix or session, how many prompts have shared that much and no more."""

    @property
    def active(self) -> int:
        return self.load.active + self.claiming

    def add(self, prompt: Prompt) -> None:
        forks = self._forks
        if shared := self.shared(prompt):
            forks[prompt.prefixes[shared - 1]] += 1
        for prefix in (*prompt.prefixes, *filter(None, [prompt.session])):
            forks[prefix] = forks.pop(prefix, 0)
        while len(forks) > _PREFIXES:
            forks.popitem(last=False)

    def shared(self, prompt: Prompt) -> int:
        """How far into its prefixes an earlier prompt went."""
        count = len(prompt.prefixes)
        while count and prompt.prefixes[count - 1] not in self._forks:
            count -= 1
        return count

    def has_session(self, prompt: Prompt) -> bool:
        return prompt.session in self._forks

    def is_fork(self, prefix: int) -> bool:
        return bool(self._forks.get(prefix))


Known = TypeVar("Known", bound=Holdings)


def rank(replicas: Sequence[Known], prompt: Prompt) -> list[Known]:
    """The best first. A conversation's next turn extends a prefix that nobody else has, and stays
    with it unless its replica is much the busiest. A prefix at which prompts have parted before,
    such as a system prompt, is worth computing again elsewhere, so it yields to any imbalance."""
    if len(replicas) < 2:
        return list(replicas)
    shared = {replica: replica.shared(prompt) for replica in replicas}
    longest = max(shared.values())
    continues = bool(longest) and not prompt.opens
    continues = continues and not any(r.is_fork(prompt.prefixes[longest - 1]) for r in replicas)
    all_active = sum(r.active for r in replicas)
    all_bytes = sum(r.load.recent_bytes for r in replicas)
    # By the least and not the mean, or a new replica among many would never get the system prompt.
    most_active = _OVER_OTHERS * min(r.active for r in replicas) + 1
    most_recent = _OVER_OTHERS * min(r.load.recent for r in replicas) + 1.5

    def standing(replica: Known) -> tuple[float, ...]:
        active, recent, named = replica.active, replica.load.recent, replica.has_session(prompt)
        if named or (continues and shared[replica] == longest):
            others = (all_active - active) / (len(replicas) - 1)
            within = active < _OVER_OTHERS * others + max(4, replica.max_num_seqs // 8)
        else:
            within = active < most_active and recent < most_recent
        cached = (-named, -shared[replica]) if within else (0, 0)
        share = 2 * active / max(all_active, 1) + replica.load.recent_bytes / max(all_bytes, 1)
        return not within, *cached, share, recent, random.random()

    return sorted(replicas, key=standing)
