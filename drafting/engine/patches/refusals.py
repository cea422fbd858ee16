"""Under speculation vLLM refuses parameters that Paceline's workers can verify."""

import copy
from typing import Any

from drafting.engine.patches.apply import Patch


def _as_without_drafter(vllm_configure: Any) -> Any:
    def configure(self: Any, sampling: Any, config: Any) -> None:
        config = copy.copy(config)
        config.speculative_config = None
        vllm_configure(self, sampling, config)

    return configure


MIN_P_AND_LOGIT_BIAS = Patch(
    "vllm.sampling_params:SamplingParams._validate_spec_decode",
    ("0.32.0",),
    lambda _: lambda _self, _speculation: None,
)
BEAM_ALLOWLISTS = Patch(
    "vllm.sampling_params:BeamSearchParams.configure_logprobs", ("0.35.0",), _as_without_drafter
)


def lift_refusals(vllm_config: Any) -> None:
    """In the process that takes requests. A user's own worker might ignore these parameters."""
    if str(vllm_config.parallel_config.worker_cls).startswith("drafting."):
        MIN_P_AND_LOGIT_BIAS.apply()
        BEAM_ALLOWLISTS.apply()
