"""vLLM's CPU worker, with exact sampling, a faster draft model and a faster second start."""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.cpu_worker import CPUWorker

from drafting.engine.cpu_sampling import mend_rejection_sampler
from drafting.engine.int8 import quantize
from drafting.engine.options import INT8_DRAFTS, INT8_MODEL
from drafting.engine.outside_drafts import OutsideDraftWorker

logger = init_logger("vllm.paceline")


class CpuWorker(OutsideDraftWorker, CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        _reuse_compiled_models()
        mend_rejection_sampler()
        super().load_model(*args, **kwargs)
        runner, wanted = self.model_runner, self.vllm_config.additional_config
        colocated = getattr(runner, "drafter", None) if INT8_DRAFTS in wanted else None
        owner = runner if INT8_MODEL in wanted else colocated
        if owner and self.model_config.dtype == torch.bfloat16:
            logger.info("%d layers of the draft model run in int8", quantize(owner.model))


def _reuse_compiled_models() -> None:
    """vLLM 0.32 saves the compiled model, and then compiles again at every start: after loading it
    calls `finalize_loading`, which only the GPU backend's functions have or need."""
    load = torch.compiler.load_compiled_function

    def load_finalized(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        function = loaded._artifacts.compiled_fn
        if not hasattr(function, "finalize_loading"):
            function.finalize_loading = lambda _config: None
        return loaded

    torch.compiler.load_compiled_function = load_finalized
