"""The speculator of a target whose drafts come from outside: it drafts nothing itself."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from drafting.sources import NO_TOKEN


class OutsideSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: Any, device: Any) -> None:
        shape = vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens
        self._blank = torch.full(shape, NO_TOKEN, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """It runs no kernel."""

    def capture(self) -> None:
        """It runs no kernel."""

    def propose(self, input_batch: Any, *_: Any, **__: Any) -> Any:
        return self._blank[: input_batch.num_reqs]
