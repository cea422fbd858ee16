"""Notices that one target gets nothing from its separate drafters."""

from collections import defaultdict
from collections.abc import Iterable

from drafting.step import Delivery, Step

# A verdict takes both, so that neither a drafter's hiccup nor one slow step makes it.
_SECONDS, _STEPS = 3.0, 8

ADVICE: dict[Delivery, str] = {
    "unregistered": "no drafter is registered. Unless one is still starting, see in `serve "
    "status` whether the Drafter deployment has failed or is waiting for hardware.",
    "unreachable": "its drafters cannot be reached, do not answer, or send invalid replies. The "
    "target's log says which; check the network between their nodes, and the drafters' logs.",
    "set aside": "its drafters are set aside, since they answer later than it can wait. Give them "
    "more or faster hardware, or use `drafter.placement: colocated`.",
    "late": "its drafters are still reading prompts, or behind, when a step begins. Raise "
    "drafter.replicas, or use `drafter.placement: colocated`.",
    "empty": "its drafters answer with no tokens, as they do for a context that is too long for "
    "them. Raise drafter.engine_args.max_model_len, or use a drafter with a longer context.",
}


class Deliveries:
    """Time is that of steps, so an idle spell neither raises the warning nor clears it."""

    def __init__(self) -> None:
        self._reason: Delivery | None = None
        self._missed = defaultdict[Delivery, list[float]](list)
        self._unasked: list[float] = []

    def add(self, steps: Iterable[Step]) -> None:
        for step in (step for step in steps if len(step.accepted)):
            if step.delivery == "drafted":
                self.clear()
            elif step.delivery:
                self._miss(step.delivery, step.seconds)
            elif self._reason or self._missed:
                # A probe of K=0, or a copy that lets the drafter rest, is no recovery.
                self._unasked.append(step.seconds)
                if _is_long(self._unasked):
                    self.clear()

    def _miss(self, reason: Delivery, seconds: float) -> None:
        missed, self._unasked = self._missed, []
        missed[reason].append(seconds)
        if _is_long([seconds for some in missed.values() for seconds in some]):
            self._reason = max(missed, key=lambda reason: sum(missed[reason]))
            missed.clear()

    def clear(self) -> None:
        self._reason, self._unasked = None, []
        self._missed.clear()

    def warning(self, node: str) -> str | None:
        if not self._reason:
            return None
        return f"A target on {node} gets no drafts: {ADVICE[self._reason]}"


def _is_long(step_seconds: list[float]) -> bool:
    return len(step_seconds) >= _STEPS and sum(step_seconds) >= _SECONDS
