"""Adds to each result of a V2 runner what only its device knows. Nothing here waits for it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from drafting.engine.device_messages import NotedOutput
from drafting.engine.patches.apply import override
from drafting.engine.scheduling.recorder import DeviceSeconds
from drafting.engine.sourcing import Sourcing
from drafting.engine.versions import release
from drafting.sources import NO_TOKEN

logger = init_logger("vllm.paceline")

_LAST_SAMPLED = 7
"""Its place among the arguments of a speculator's `propose`."""


class _NotedAsyncOutput(AsyncOutput):
    def get_output(self) -> NotedOutput:
        output = NotedOutput.of(super().get_output())
        for name, read in self.readers.items():
            try:
                setattr(output, name, read())
            except Exception:
                logger.exception("Paceline could not read a step's %s", name)
        return output


def add_note(output: Any, name: str, read: Callable[[], Any]) -> None:
    """`read` is called once the step's tokens have reached the host, and with them all that was
    asked of the device before."""
    if isinstance(output, AsyncOutput):  # only the last stage of a pipeline samples
        output.__class__ = _NotedAsyncOutput
        vars(output).setdefault("readers", {})[name] = read


class _HostEvent:
    """A CPU has done its work by the time that it has launched it."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._at - self._at)


class DeviceClock:
    """Times each step by when the device has sampled its tokens.

    The scheduler cannot. With one GPU it launches the next step and its drafter before it collects
    a result. With more, a result waits for the launch of its own drafter. So where launching is
    the slower part, its clock holds later drafts, and where the device is, earlier ones.

    A step takes no less than its launch did. A host that was ahead of the device would otherwise
    hide a slow launch for as long as a probe lasts.
    """

    def __init__(self, runner: Any) -> None:
        on_cpu = runner.device.type == "cpu"
        self.new_event: Callable[[], Any] = (
            _HostEvent if on_cpu else partial(torch.cuda.Event, enable_timing=True)
        )
        self.host_clock: Callable[[], float] = time.perf_counter
        self._began = self._sampled = None
        self._launching = self._entered = 0.0
        override(runner, "execute_model", lambda own: partial(self._execute_model, own))
        override(runner, "sample", lambda own: partial(self._sample, own))
        override(runner, "sample_tokens", lambda own: partial(self._sample_tokens, own))

    def _mark(self) -> Any:
        event = self.new_event()
        event.record()
        return event

    def _launch(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        self._entered = self.host_clock()
        output = own(*args, **kwargs)
        self._launching += self.host_clock() - self._entered
        return output

    def _execute_model(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            return own(*args, **kwargs)
        self._began = self._mark()
        return self._launch(own, *args, **kwargs)

    def _sample(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        """One step's time ends here, and the next one's begins with the drafter."""
        tokens = own(*args, **kwargs)
        before, self._sampled, now = self._sampled or self._began, self._mark(), self.host_clock()
        launching = self._launching + now - self._entered
        self._read = partial(_seconds, before, self._began, self._sampled, launching)
        self._launching, self._entered = 0.0, now
        return tokens

    def _sample_tokens(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        if output := self._launch(own, *args, **kwargs):
            add_note(output, "seconds", self._read)
        return output


def _seconds(before: Any, began: Any, sampled: Any, launching: float) -> DeviceSeconds:
    since_last_step = max(before.elapsed_time(sampled) / 1000, launching)
    return DeviceSeconds(since_last_step, began.elapsed_time(sampled) / 1000)


def mark_misses(runner: Any) -> None:
    """vLLM's n-gram kernel pads with what it is told is the last token. Tell it `NO_TOKEN`."""
    blanks = torch.full_like(runner.req_states.last_sampled_tokens, NO_TOKEN)

    def propose(own: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            return own(*args, **kwargs)
        return own(*args[:_LAST_SAMPLED], blanks, *args[_LAST_SAMPLED + 1 :], **kwargs)

    override(runner.speculator, "propose", lambda own: partial(propose, own))


class RealDrafts:
    """Counts each request's drafts that were neither padding nor trimmed on the device."""

    def __init__(self, runner: Any, has_misses: bool) -> None:
        self._runner, drafts = runner, runner.req_states.draft_tokens
        self._lengths = torch.full_like(drafts[:, 0], drafts.shape[1])  # [slot]
        override(runner, "sample_tokens", lambda own: partial(self._sample_tokens, own))
        if has_misses:
            override(runner.speculator, "propose", lambda own: partial(self._propose, own))

    def _propose(self, own: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        drafts = own(input_batch, *args, **kwargs)
        if kwargs.get("dummy_run"):
            return drafts
        found, slots = drafts != NO_TOKEN, input_batch.idx_mapping
        self._lengths[slots] = found.sum(dim=1)
        # The target embeds every draft, so each must be a real token again.
        return drafts.where(found, self._runner.req_states.last_sampled_tokens[slots].view(-1, 1))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _sample_tokens(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._runner.execute_model_state
        if not state or state.input_batch.num_draft_tokens_per_req is None:
            return own(*args, **kwargs)
        batch = state.input_batch
        real = self._lengths[batch.idx_mapping].minimum(batch.cu_num_logits.diff() - 1)
        real = real.to("cpu", non_blocking=True)
        output = own(*args, **kwargs)
        add_note(output, "real_drafts", real.tolist)
        return output


def note_steps(runner: Any, config: Any, sourcing: Sourcing | None) -> DeviceClock | None:
    """Call before the lookup is put behind the speculator: it counts real drafts by itself."""
    speculation = config.speculative_config
    if not speculation or (sourcing and sourcing.is_separate):
        return None
    by_ngram = speculation.method in ("ngram", "ngram_gpu")  # a custom method has None here
    has_misses = by_ngram and (not sourcing or sourcing.has_drafter)
    trims = speculation.enable_adaptive_verification and not release().counts_verified_drafts
    if runner.speculator is not None:  # earlier stages of a pipeline have none
        if has_misses:
            mark_misses(runner)
        if (has_misses or trims) and not sourcing:
            RealDrafts(runner, has_misses)
    return DeviceClock(runner) if config.parallel_config.pipeline_parallel_size == 1 else None
