"""The scheduler of a V2 runner, on whose device a kernel chooses the drafts.

The device has the newest tokens, which this process may see only a step later. So the index and
the chances are kept here and copied there, and the width of a step is a forecast.
"""

from collections import deque
from itertools import compress
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from drafting.engine.device_messages import Orders
from drafting.engine.scheduling.sourced import SourcedScheduler, costing_only_speed


class DeviceScheduler(SourcedScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._passes = self._width = 0  # of the last step scheduled
        self._ended_passes = 0
        self._timed_passes: deque[int] = deque()  # for each step in flight

    def drafts_made(self, k: int) -> int:
        return max(k, self.chooser.copy_cap(k, self.recorder.plan))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        k, rests, was_busy = self.k, False, self.recorder.is_busy
        last_width, self._width = self._width, k
        with costing_only_speed("choose a width"):
            self._width, rests = self._choose_width(last_width)
        for request in self.running:
            request.spec_token_ids = request.spec_token_ids[: self._width]
        output = super().schedule(*args, **kwargs)
        if output.total_num_scheduled_tokens:
            rests = rests and self.k == k and not output.scheduled_new_reqs
            passes = self.k * (self.sourcing.has_drafter and not rests)
            # By the device's clock, the drafter's time falls in the step that verifies its drafts.
            self._timed_passes.append(self._passes * was_busy)
            self._passes = passes
        with costing_only_speed("instruct the lookup"):
            names = [name for name in output.num_scheduled_tokens if name in self.lookup.slots]
            output.paceline = Orders(
                self.lookup.store.take_changes(),
                self.lookup.chances.copy(),
                names,
                self.lookup.rows[self.lookup.batch(names)],
                self.chooser.copy_cap(self.k, self.recorder.plan),
                self._passes,
                paused=not self.k,
            )
        return output

    def _choose_width(self, last_width: int) -> tuple[int, bool]:
        """The device drafts in full. Choose how much of that the next step verifies, and say
        whether lookups can do without the drafter after it."""
        plan = self.recorder.plan
        names = [r.request_id for r in self.running if r.request_id in self.lookup.slots]
        names = [name for name in names if not self.requests[name].is_prefill_chunk]
        slots = self.lookup.batch(names)
        if not self.lookup.caps(slots, self.sourcing.width).any():
            return 0, False
        if not plan.prices:
            return self.k, False
        unseen = len(self._timed_passes) * (last_width + 1)
        ahead = unseen + last_width + 1
        begun = self.chooser.begin(slots, self.k, plan, may_rest=True, ahead=ahead)
        wider = [width for width in self.sourcing.widths(len(names)) if width > self._passes]
        survival = self.chooser.foreseen(begun, self._passes, unseen)
        width = self.chooser.width(begun, self._passes, [self._passes, *wider], survival)
        return width, not begun.passes

    def drafter_work(self) -> tuple[int, float | None]:
        return self._ended_passes, None

    def take_result(self, scheduled: Any, result: Any) -> None:
        self._ended_passes, self.asked = self._timed_passes.popleft(), ()
        new = {request.req_id for request in scheduled.scheduled_new_reqs}
        # Until a request has an answer, its notes are an earlier request's or a prompt chunk's.
        known = [
            name in self.lookup.slots
            and name not in new
            and self.requests[name].num_output_tokens > 0
            for name in result.req_ids
        ]
        if (notes := getattr(result, "notes", None)) is not None and any(known):
            names, notes = list(compress(result.req_ids, known)), notes[known]
            self.offered.update(zip(names, map(tuple, notes[:, :2].tolist()), strict=True))
            self.lookup.note_drafter(self.lookup.batch(names), notes[:, 2:])
            # An n-gram drafter may run and find nothing, which the tuner must learn.
            self.asked = set(compress(names, (notes[:, 2] >= 0) | bool(self._ended_passes)))
        super().take_result(scheduled, result)


class AsyncDeviceScheduler(DeviceScheduler, AsyncScheduler):
    pass
