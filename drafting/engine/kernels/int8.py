"""Makes a draft model on the CPU multiply in 8-bit integers.

Drafting a token reads every weight of the draft model once, so smaller weights draft sooner. The
target is untouched and verifies every draft: rounding can cost acceptance, never a token.
"""

from typing import Any

import torch

from drafting.engine.patches.apply import override

# The kernel works on whole tiles.
_TILE = 32


def quantize(model: Any) -> int:
    """Convert the layers of a bfloat16 model that this processor can run so, and count them."""
    has_kernel = hasattr(torch.ops._C, "int8_scaled_mm_with_quant")
    if not has_kernel or not torch.cpu._is_avx512_bf16_supported():
        return 0
    return sum(_quantize(layer) for layer in model.modules())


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

    override(layer, "cpu_linear", lambda _: linear)
    return True
