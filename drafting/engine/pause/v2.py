"""The pause on vLLM's V2 runner, which GPUs use."""

from contextlib import ExitStack
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from drafting.engine.options import OFFERS_ZERO
from drafting.engine.patches.apply import override
from drafting.engine.pause.backlog import Backlog
from drafting.engine.pause.replay import Replay, why_it_cannot_catch_up
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.versions import release

logger = init_logger("vllm.paceline")


class Pause:
    """Takes the place of the speculator's `propose`. Every rank gets the same orders, so all rest
    and catch up alike."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._speculator = runner, runner.speculator
        self._propose = runner.speculator.propose
        self._replay: Replay | None = None
        self._backlog: Backlog | None = None
        self._paused = False
        override(runner.speculator, "propose", lambda _: self.propose)

    @classmethod
    def of(cls, runner: Any) -> "Pause | None":
        has_model = isinstance(runner.speculator, DraftModelSpeculator)
        return cls(runner) if has_model and not why_k_is_held(runner.vllm_config) else None

    def reserve(self, available_bytes: int) -> int:
        """The part of the KV cache's memory that is to hold hidden states."""
        runner, speculator = self._runner, self._speculator
        if isinstance(speculator, DFlashSpeculator | Gemma4Speculator):
            return 0
        if OFFERS_ZERO not in runner.vllm_config.additional_config:
            return 0
        if type(speculator) not in (EagleSpeculator, MTPSpeculator, StandaloneARSpeculator):
            logger.info("%s cannot catch up, so it also runs at K=0", type(speculator).__name__)
            return 0
        if why := why_it_cannot_catch_up(runner):
            logger.info("The drafter also runs at K=0: %s", why)
            return 0
        self._replay = Replay(runner)
        if share := self._replay.share_of_memory():
            logger.info(
                "%.1f%% of the KV cache's memory goes to hidden states, so that the drafter can "
                "rest at K=0. To have it back, leave 0 out of autotune.lengths.",
                100 * share,
            )
        return int(share * available_bytes)

    def allocate(self) -> None:
        """Call once the KV cache exists."""
        if self._replay:
            self._backlog = Backlog(self._runner, self._replay)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def take_orders(self, scheduled: Any) -> None:
        # Lookups relieve the drafter for a few steps at a time. One pass in a graph then costs
        # less than catching up, which waits for the device.
        orders = getattr(scheduled, "paceline", None)
        self._paused = not orders or orders.paused
        if self._backlog and scheduled.kv_cache_block_copies:
            self._backlog.copy_blocks(scheduled.kv_cache_block_copies)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def propose(self, batch: Any, *args: Any, **step: Any) -> Any:
        speculator, passes = self._speculator, step.get("num_speculative_tokens")
        if passes is None or step.get("dummy_run"):
            return self._propose(batch, *args, **step)
        drafts = speculator.draft_tokens[: batch.num_reqs]
        if not passes and isinstance(speculator, Gemma4Speculator):
            return drafts  # it reads the target's cache, and has none to keep
        if self._backlog:
            images, _ = step.get("mm_inputs") or ((), None)  # gone after this step
            if self._paused and not passes and not images:
                _metadata, _slots, last_hidden_states, inner_hidden_states, *_ = args
                self._backlog.skip(batch, last_hidden_states, inner_hidden_states)
                return drafts
            self._catch_up(self._backlog, batch)
        with ExitStack() as stack:
            if not release().all_drafters_follow_k:
                for name, value in _drafting_less(speculator, passes, step).items():
                    stack.callback(override(speculator, name, lambda _, value=value: value))  # type: ignore[misc]
            self._propose(batch, *args, **step)
        return drafts

    def _catch_up(self, backlog: Backlog, batch: Any) -> None:
        try:
            backlog.catch_up(batch)
        except Exception:
            if self._runner.parallel_config.world_size > 1:
                raise  # ranks that are out of step would sum the wrong tensors
            logger.exception("Paceline could not let the drafter catch up, so drafts may be poor")


def _drafting_less(speculator: Any, passes: int, step: dict[str, Any]) -> dict[str, Any]:
    """What to replace for one step, in a speculator that takes no notice of K."""
    if isinstance(speculator, StandaloneARSpeculator):
        return {"num_speculative_steps": max(passes, 1)}
    if isinstance(speculator, DFlashSpeculator) and not passes:
        step["is_profile"] = True  # which only keeps it from its graphs
        return dict.fromkeys(("_build_uniform_attn_metadata", "_generate_draft"), _nothing)
    return {}


def _nothing(*_: Any, **__: Any) -> None:
    pass
