"""How long a target should wait for drafts."""

_MAX_SECONDS = 1.0
_FIRST_GAIN = 2.0
_LEAST_GAIN = 0.3  # so that a bad spell of acceptance cannot end all waiting for good


class Patience:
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
            return _MAX_SECONDS
        gain = max(self._gain, _LEAST_GAIN)
        share = missing * gain / (missing + present + others + present * gain)
        return max(self.floor_seconds, min(self._step_seconds * share, _MAX_SECONDS))
