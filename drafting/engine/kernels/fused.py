"""Has a draft model on the CPU use vLLM's fused kernels, which vLLM there leaves to the compiler.

They round a little differently from the plain operations, so the target keeps those.
"""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from drafting.engine.patches.apply import override

# The kernels work on whole vectors.
_VECTOR = 32


def fuse(model: Any) -> None:
    for layer in model.modules():
        if type(layer) is RMSNorm and not layer.variance_size_override:
            _run_with(layer, partial(_rms_norm, layer))
        elif type(layer) is SiluAndMul:
            _run_with(layer, _silu_and_mul)


def _run_with(layer: Any, kernel: Any) -> None:
    override(layer, "_forward_method", lambda _: kernel)


def _suits(x: Any) -> bool:
    return bool(x.ndim == 2 and x.is_contiguous() and not x.shape[1] % _VECTOR)


def _rms_norm(layer: Any, x: Any, residual: Any = None) -> Any:
    if not _suits(x) or x.dtype != layer.weight.dtype:
        return layer.forward_native(x, residual)
    if residual is None:
        torch.ops._C.rms_norm(out := torch.empty_like(x), x, layer.weight, layer.variance_epsilon)
        return out
    torch.ops._C.fused_add_rms_norm(x, residual, layer.weight, layer.variance_epsilon)
    return x, residual


def _silu_and_mul(x: Any) -> Any:
    if not _suits(x):
        return SiluAndMul.forward_native(x)
    torch.ops._C.silu_and_mul(out := x.new_empty(len(x), x.shape[1] // 2), x)
    return out
