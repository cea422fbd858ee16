"""Matrix products that read 16-bit weights and multiply in float32.

A decode step on a CPU waits for its weights to come from memory. Without BF16 instructions vLLM
must choose between float32 weights, which are twice the bytes, and 16-bit arithmetic, which is so
slow that verifying K tokens costs K steps. PyTorch's FBGEMM kernel widens float16 weights in
registers, and so has neither cost.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED

logger = init_logger("vllm.paceline")

_FLOAT32_ROUNDING = 2.0**-24
_WEIGHTS_AT_ONCE = 1 << 18  # what stays in the processor's cache

_waiting: list["HalfLinear"] = []


def _halving(vllm_dispatch: Any) -> Any:
    def dispatch(layer: Any, remove_weight: bool) -> None:
        weight = layer.weight.detach()
        if weight.is_meta or weight.ndim != 2 or not (scale := float16_scale(weight)):
            vllm_dispatch(layer, remove_weight)
            return
        layer.cpu_linear = HalfLinear(weight, scale)
        if remove_weight:  # else an embedding, which is multiplied only if it is also the head
            layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
            _waiting.append(layer.cpu_linear)

    return dispatch


HALF_WEIGHTS = Patch(
    "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm", SUPPORTED, _halving
)


@contextmanager
def half_weights() -> Iterator[None]:
    """For the models that are loaded in this block."""
    has_kernel = "fbgemm" in torch.backends.quantized.supported_engines  # x86 with AVX2
    try:
        with HALF_WEIGHTS.applied() if has_kernel else nullcontext():
            yield
    finally:
        waiting = _waiting.copy()
        _waiting.clear()
    # One core packs only 100 million weights a second, and a new thread is bound to this one's.
    unbind = partial(os.sched_setaffinity, 0, os.sched_getaffinity(os.getppid()))
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=unbind) as pool:
        list(pool.map(HalfLinear.pack, waiting))
    if waiting:
        logger.info("%d layers keep their weights in 16 bits", len(waiting))


def float16_scale(weight: Any) -> float | None:
    """A power of two at which float16 holds these weights as closely as float32 holds a number.

    It holds every bfloat16 from 2^-17 to 65,504 exactly, so 16-bit checkpoints have one.
    """
    if _fits(weight, 1.0):
        return 1.0
    _, exponent = math.frexp(float(torch.linalg.vector_norm(weight, math.inf)))
    scale = math.ldexp(1, 15 - exponent)
    return scale if _fits(weight, scale) else None


def _fits(weight: Any, scale: float) -> bool:
    for part in weight.reshape(-1).split(_WEIGHTS_AT_ONCE):
        exact = part.float() * scale
        error = exact.half().float().sub_(exact)
        if not error.dot(error) <= _FLOAT32_ROUNDING**2 * exact.dot(exact):
            return False
    return True


class HalfLinear:
    def __init__(self, weight: Any, scale: float) -> None:
        self._weight, self._scale, self._packed = weight, scale, None
        # `_op` is the kernel's entry, past checks in Python.
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default._op

    def pack(self) -> None:
        if self._packed is None:
            weight = self._weight.float()
            weight = weight if self._scale == 1 else weight * self._scale
            self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
            self._weight = None

    def __call__(self, x: Any, _weight: Any, bias: Any) -> Any:
        self.pack()
        y = self._multiply(x.float(), self._packed)
        if self._scale != 1:
            y.div_(self._scale)
        return (y if bias is None else y.add_(bias)).to(x.dtype)
