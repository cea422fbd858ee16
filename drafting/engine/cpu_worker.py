"""A CPU worker whose draft model multiplies in 8-bit integers.

Drafting a token reads every weight of the draft model once, so halving the weights nearly halves
the time. The target is untouched and verifies every draft: rounding can cost acceptance, never a
token.
"""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.cpu_worker import CPUWorker

logger = init_logger("vllm.paceline")

# The kernel works on whole tiles.
_TILE = 32


class Int8DraftWorker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        drafter = getattr(self.model_runner, "drafter", None)
        if drafter is None or self.model_config.dtype != torch.bfloat16 or not _has_kernel():
            return
        count = sum(_quantize(layer) for layer in drafter.model.modules())
        logger.info("Paceline: %d layers of the draft model run in int8", count)


def _has_kernel() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported()) and hasattr(
        torch.ops._C, "int8_scaled_mm_with_quant"
    )


def _quantize(layer: Any) -> bool:
    """Swap one layer's matrix product for an int8 one, with a scale for each output channel."""
    width = getattr(layer, "input_size_per_partition", getattr(layer, "embedding_dim", 0))
    if not hasattr(layer, "cpu_linear") or not width or width % _TILE:
        return False
    # vLLM has already repacked the weight in its backend's own layout and dropped the original.
    # Multiplying by the identity gives it back exactly, whichever backend that was.
    weight = layer.cpu_linear(torch.eye(width, dtype=torch.bfloat16), layer.weight, None).T.float()
    if weight.shape[0] % _TILE:
        return False
    scale = (weight.abs().amax(dim=1) / 127).clamp(min=1e-12)  # [outputs]
    rounded = (weight / scale[:, None]).round().to(torch.int8).contiguous()
    packed = torch.ops._C.convert_weight_packed(rounded)

    def linear(x: Any, _weight: Any, bias: Any) -> Any:
        y = torch.ops._C.int8_scaled_mm_with_quant(x, packed, scale, None, torch.bfloat16, True)
        return y if bias is None else y + bias.to(y.dtype)

    layer.cpu_linear = linear
    return True
