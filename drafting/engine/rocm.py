"""Which of Paceline's defaults for AMD GPUs an engine gets. Loads no vLLM.

They depend on each layer and on the drafter's class, so `workers/rocm.py` settles them as the
models load. A named backend in the options would stop every model that it does not suit.
"""

import re
from collections.abc import Mapping
from typing import Any

ROCM_KEY = "paceline_rocm"
"""In vLLM's `additional_config`: the defaults that the user has left to us."""
ATTENTION, LOCAL_ARGMAX = "attention", "local_argmax"
ROCM_WORKER = "drafting.engine.workers.rocm.RocmWorker"


def rocm_options(
    engine_args: Mapping[str, Any], speculative_args: Mapping[str, Any]
) -> dict[str, Any]:
    """For an engine that verifies or makes drafts."""
    if engine_args.get("worker_cls"):
        return {}
    nested = str(engine_args.get("attention_config"))  # a mapping, or JSON
    backends = (
        engine_args.get("attention_backend"),
        engine_args.get("attention_config.backend"),
        *re.findall(r"\bbackend\W+(\w+)", nested),
        speculative_args.get("attention_backend"),
    )
    wanted = {
        # vLLM never asks for our order where a backend is named, but it forgets an `auto`.
        ATTENTION: not any(str(backend).lower() == "auto" for backend in backends),
        LOCAL_ARGMAX: "use_local_argmax_reduction" not in speculative_args,
    }
    if not (names := [name for name, holds in wanted.items() if holds]):
        return {}
    return {"worker_cls": ROCM_WORKER, f"additional_config.{ROCM_KEY}": names}
