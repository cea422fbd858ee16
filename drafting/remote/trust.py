"""Whether a drafter is worth asking."""

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_ROUNDS_TO_FORGIVE = 20
# A drafter on the edge must not be taken back only to stall the target again.
_TRIAL_MARGIN = 0.8


class Trust:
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

    def judge_trial(self, answered_at: float, patience_seconds: float) -> None:
        assert self.trial
        if answered_at - self.trial[1] <= _TRIAL_MARGIN * patience_seconds:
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
