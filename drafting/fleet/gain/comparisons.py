"""Times steps with drafts against the plain steps around them, so that drift cancels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from drafting.step import Step
from drafting.tuner.cost.model import context_band

_NEAR_STEPS = 4.0
_LIKE_BATCH = 0.1
_LEAST_NOISE = 0.02
_LEAST_DEGREES = 4

Load = tuple[int, int]
"""The octave of the batch size, and the band of the context."""
Work = tuple[int, int]
"""Draft positions for each request, and the drafter's passes that share their time."""
PLAIN: Work = (-1, 0)
"""No source drafted, and nothing was verified."""


class Sample(NamedTuple):
    """A step that only decoded."""

    load: Load
    work: Work | None
    """None where K changed, so that the time is the price of nothing."""
    k: int
    batch: int
    tokens: float
    """Made for each request."""
    seconds: float
    work_seconds: float
    """Without the drafter's time where that is known. It varies with waits and catching up."""

    @classmethod
    def of(cls, step: Step, has_drafter: bool) -> "Sample | None":
        batch, mix = len(step.accepted), step.mix
        spoiled = step.prefill_tokens or step.late_prefill_tokens or step.canned or step.disturbed
        if spoiled or not batch or not 0 < step.seconds < math.inf:
            return None
        if mix:
            slots, passes, apart = mix.slots, mix.passes, mix.drafting_seconds
        else:
            slots = step.k * batch if step.drafted is None else sum(step.drafted)
            passes, apart = step.k, None
        work: Work | None = (round(slots / batch), passes if apart is None else 0)
        seconds = step.seconds - (apart or step.waited)
        if not step.timed or seconds <= 0:
            work = None
        # A tuned K of 0 still verifies copies. With lookups alone, K only caps them.
        elif not slots and not passes and not (step.k and has_drafter):
            work = PLAIN
        load = batch.bit_length(), context_band(step.context_tokens)
        tokens = 1 + sum(step.accepted) / batch
        return cls(load, work, step.k, batch, tokens, step.seconds, seconds)


class Comparison(NamedTuple):
    """What some work took, over what a plain step took."""

    serial: int
    """Comparisons with the same one share their plain steps, and so their errors."""
    at: float
    log_ratio: float
    variance: float
    """Expected from the scatter among like steps."""
    plain_steps: int


def compare(
    samples: Sequence[Sample], serial: int, at: float
) -> Iterator[tuple[Load, Work, Comparison]]:
    """`samples` are consecutive steps of one replica.

    Both sides are means of logs. A stall then weighs on a lone plain step as it does on the many
    around it, which would not hold for means of seconds or for medians.
    """
    places = defaultdict[tuple[Load, Work], list[int]](list)
    for place, sample in enumerate(samples):
        if sample.work:
            places[sample.load, sample.work].append(place)
    others = [(load, work) for load, work in places if work != PLAIN and (load, PLAIN) in places]
    degrees = sum(len(like) - 1 for like in places.values())
    if not others or degrees < _LEAST_DEGREES:
        return
    logs = np.log([sample.work_seconds if sample.work else 1 for sample in samples])
    batches = np.log([sample.batch for sample in samples])
    # Successive differences, since slow drift is no part of a comparison's error.
    squares = {key: np.square(np.diff(logs[like])).sum() / 2 for key, like in places.items()}
    noise = max(sum(squares.values()) / degrees, _LEAST_NOISE**2)
    for load, work in others:
        plain, drafted = places[load, PLAIN], places[load, work]
        weights = np.exp(-np.abs(np.subtract.outer(plain, drafted)) / _NEAR_STEPS)
        weights *= np.abs(np.subtract.outer(batches[plain], batches[drafted])) <= _LIKE_BATCH
        if weights.any():
            of_plain, of_drafted = (weights.sum(axis=axis) / weights.sum() for axis in (1, 0))
            log_ratio = of_drafted @ logs[drafted] - of_plain @ logs[plain]
            # A stall among a few plain steps would vanish in the noise of all.
            plain_noise = max(noise, squares[load, PLAIN] / max(len(plain) - 1, 1))
            variance = plain_noise * (of_plain @ of_plain) + noise * (of_drafted @ of_drafted)
            steps = round(1 / (of_plain @ of_plain))
            yield load, work, Comparison(serial, at, float(log_ratio), float(variance), steps)
