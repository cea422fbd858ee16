"""Where the tokens that a drafter catches up on lie, in a pass and in the KV cache."""

from itertools import accumulate
from typing import Any

import torch

from drafting.engine.pause.spans import Span


class PassLayout:
    """Tensors on the host, with an entry for each span unless they say otherwise."""

    def __init__(self, spans: list[Span]) -> None:
        self.rows, starts, self.ends = torch.tensor(spans, dtype=torch.int32).T.contiguous()
        self.lengths = self.ends - starts
        self.offsets = torch.tensor([0, *accumulate(self.lengths.tolist())], dtype=torch.int32)
        self.positions = torch.cat([torch.arange(span.start, span.end) for span in spans])
        """Of each token."""


def keeps_every_block(cache_spec: Any) -> bool:
    """A sliding window's old blocks go to other requests, and must never be written again."""
    from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec  # 0.32's

    layers = getattr(cache_spec, "kv_cache_specs", {"all": cache_spec}).values()
    return all(type(layer) in (FullAttentionSpec, MLAAttentionSpec) for layer in layers)
