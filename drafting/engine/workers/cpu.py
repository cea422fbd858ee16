"""vLLM's CPU worker, with faster models and a drafter that rests at K=0."""

import os
from contextlib import nullcontext
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.cpu_worker import CPUWorker

from drafting.engine.cpu.environment import has_bf16
from drafting.engine.kernels.cpu_graphs import Graphed
from drafting.engine.kernels.fused import fuse
from drafting.engine.kernels.half_weights import half_weights
from drafting.engine.kernels.int8 import quantize
from drafting.engine.options import INT8_DRAFTS, IS_DRAFTER
from drafting.engine.patches.apply import override
from drafting.engine.patches.compiled_models import REUSE_COMPILED
from drafting.engine.patches.gated_delta_net import (
    ONE_TOKEN_CHUNKS,
    ONE_TOKEN_PROMPTS,
    SHORT_DRAFTS,
)
from drafting.engine.patches.idle_groups import ONE_POLLING_THREAD
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.workers.base import OutsideDraftWorker
from drafting.engine.workers.deferred import DeferredDrafter, Drafted
from drafting.sources.choice import Stop

logger = init_logger("vllm.paceline")


class CpuWorker(OutsideDraftWorker, CPUWorker):
    _deferred: DeferredDrafter | None = None

    def init_device(self) -> None:
        alone = self.parallel_config.world_size_across_dp == 1
        with ONE_POLLING_THREAD.applied() if alone else nullcontext():
            super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        REUSE_COMPILED.apply()
        if self.model_config.is_hybrid:
            for patch in (ONE_TOKEN_CHUNKS, ONE_TOKEN_PROMPTS, SHORT_DRAFTS):
                patch.apply()
        # The compiler cannot follow that kernel.
        halved = self.model_config.enforce_eager and not self._multiplies_in_bf16
        with half_weights() if halved else nullcontext():
            super().load_model(*args, **kwargs)
        runner, speculation = self.model_runner, self.speculative_config
        if IS_DRAFTER in self.vllm_config.additional_config:
            self._speed_up_drafter(runner.model, self.model_config)
        elif self.on_v1 and speculation and speculation.uses_draft_model():
            self._speed_up_drafter(runner.drafter.model, speculation.draft_model_config)

    @property
    def _multiplies_in_bf16(self) -> bool:
        return self.model_config.dtype == torch.bfloat16 and has_bf16(os.environ)

    def _speed_up_drafter(self, model: Any, config: Any) -> None:
        if INT8_DRAFTS in self.vllm_config.additional_config and self._multiplies_in_bf16:
            logger.info("%d layers of the draft model run in int8", quantize(model))
        if not self.model_config.enforce_eager:
            return
        fuse(model)
        # These steer their kernels from Python, which a graph does not see.
        steered = config.is_hybrid or config.is_attention_free or config.is_moe or config.use_mla
        if not steered and self.parallel_config.world_size == 1:
            override(model, "forward", Graphed)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        if self.on_v1 and self.speculative_config and not why_k_is_held(self.vllm_config):
            from drafting.engine.pause.v1 import pause_at_zero  # it needs V1's modules

            pause_at_zero(self.model_runner)
        if self.on_v1 and self._sourcing and self.speculative_config.method != "ngram":
            self._deferred = DeferredDrafter(self.model_runner)

    def paceline_draft(self, names: list[str], passes: int, stop: Stop | None) -> Drafted:
        """The scheduler calls this after each step, in the place of `take_draft_token_ids`."""
        if self._deferred:
            drafted: Drafted = self._deferred.draft(names, passes, stop)
            return drafted
        found = self.take_draft_token_ids()
        drafts = dict(zip(found.req_ids, found.draft_token_ids, strict=True)) if found else {}
        return passes, {name: drafts.get(name, []) for name in names}, {}
