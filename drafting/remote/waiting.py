"""How long a target waits for drafts, and which drafters it waits for."""

_MAX_SECONDS = 1.0
_FIRST_GAIN = 2.0
_LEAST_GAIN = 0.3  # so that a bad spell of acceptance cannot end all waiting for good


class WaitBudget:
    def __init__(self) -> None:
        self._step_seconds: float | None = None
        self._gain = _FIRST_GAIN
        self.floor_seconds = 0.0

    def note_step(self, seconds: float) -> None:
        """A step's own time, without waiting. Prefill only ever lengthens it, so rises are slow."""
        known = self._step_seconds or seconds
        self._step_seconds = known + 0.2 * (min(seconds, 1.5 * known) - known)

    def note_accepted(self, tokens: float) -> None:
        """The mean number of drafts accepted in a round."""
        self._gain += 0.05 * (tokens - self._gain)

    def forget_a_little(self) -> None:
        """Without drafts nothing shows acceptance, so an old, poor figure must fade."""
        self.note_accepted(_FIRST_GAIN)

    def seconds(self, missing: int = 1, present: int = 0, others: int = 0) -> float:
        """When `missing` drafts are awaited, `present` are in and `others` have none.

        Waiting w delays everybody, so it pays while w / step is less than the share of tokens that
        the missing drafts would add.
        """
        if self._step_seconds is None:
            return max(self.floor_seconds, _MAX_SECONDS)
        gain = max(self._gain, _LEAST_GAIN)
        share = missing * gain / (missing + present + others + present * gain)
        return max(self.floor_seconds, min(self._step_seconds * share, _MAX_SECONDS))


_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_ROUNDS_TO_FORGIVE = 20
# A drafter on the edge must not be taken back only to stall the target again.
_TRIAL_MARGIN = 0.8


class CircuitBreaker:
    """A drafter is used only once it has answered a test question in time, since it connected or
    last kept the target waiting in vain. Each failure doubles the pause before its next test."""

    def __init__(self, now: float) -> None:
        self.lost_at: float | None = now
        self.trial: tuple[int, float] | None = None
        """The sequence of the unanswered test question, and when it was sent."""
        self._next_trial_at = now
        self._pause = _FIRST_PAUSE_SECONDS
        self._timely_rounds = 0

    def trial_is_due(self, now: float) -> bool:
        return self.lost_at is not None and self.trial is None and now >= self._next_trial_at

    def judge_trial(self, answered_at: float, budget_seconds: float) -> None:
        assert self.trial
        if answered_at - self.trial[1] <= _TRIAL_MARGIN * budget_seconds:
            self.lost_at = None
        else:
            self.lose(answered_at)
        self.trial = None

    def try_again_soon(self) -> None:
        self._next_trial_at, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    def note_timely_round(self) -> None:
        self._timely_rounds += 1
        if self._timely_rounds >= _ROUNDS_TO_FORGIVE:
            self._pause = _FIRST_PAUSE_SECONDS

    def lose(self, now: float) -> None:
        self.lost_at = self.lost_at or now
        self._next_trial_at, self._timely_rounds = now + self._pause, 0
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
