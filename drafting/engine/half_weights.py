"""Matrix products that read 16-bit weights and multiply in float32.

A decode step on a CPU waits for its weights to come from memory. Without BF16 instructions vLLM
must choose between float32 weights, which are twice the bytes, and 16-bit arithmetic, which is so
slow that verifying K tokens costs K steps. PyTorch's FBGEMM kernel widens float16 weights in
registers, and so has neither cost.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers import utils

_vllm_dispatch = utils.dispatch_cpu_unquantized_gemm
_FLOAT32_ROUNDING = 2.0**-24
_WEIGHTS_AT_ONCE = 1 << 18  # what stays in the processor's cache


def use_half_weights() -> None:
    """Call before the model is loaded."""
    if "fbgemm" in torch.backends.quantized.supported_engines:  # x86 with AVX2
        utils.dispatch_cpu_unquantized_gemm = _dispatch


def fits_float16(weight: Any) -> bool:
    """Whether float16 holds these weights at least as closely as float32 holds a number.

    It holds every bfloat16 from 2^-17 to 65,504 exactly, so 16-bit checkpoints nearly always pass.
    """
    for part in weight.reshape(-1).split(_WEIGHTS_AT_ONCE):
        error = part.half().float().sub_(part)
        if not error.dot(error) <= _FLOAT32_ROUNDING**2 * part.dot(part):
            return False
    return True


def half_linear(weight: Any) -> Callable[[Any], Any]:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # past slow checks in Python
    return lambda x: multiply(x, packed)


def _dispatch(layer: Any, remove_weight: bool) -> None:
    weight = layer.weight
    if weight.is_meta or weight.ndim != 2 or not fits_float16(wide := weight.detach().float()):
        _vllm_dispatch(layer, remove_weight)
        return
    if remove_weight:
        multiply = half_linear(wide)
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
    else:  # an embedding, which is multiplied only if it is also the model's head
        packed = cache(lambda: half_linear(layer.weight.detach().float()))

        def multiply(x: Any) -> Any:
            return packed()(x)

    def linear(x: Any, _weight: Any, bias: Any) -> Any:
        y = multiply(x.float())
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    layer.cpu_linear = linear
