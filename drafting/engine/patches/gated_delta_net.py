"""Faults in the CPU kernels of hybrid models such as Qwen3.5."""

from typing import Any

import torch

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED

_KERNELS = "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention"


def _dense(tensor: Any) -> Any:
    """With one token a tensor counts as contiguous whatever its strides, which the kernels check.
    So a prompt's chunk of one token would end the engine."""
    return tensor.clone(memory_format=torch.contiguous_format) if len(tensor) == 1 else tensor


def _with_dense_input(convolve: Any) -> Any:
    return lambda x, **kwargs: convolve(x=_dense(x.T).T, **kwargs)


def _with_dense_slots(update: Any) -> Any:
    name = "initial_state_indices"
    return lambda **kwargs: update(**kwargs | {name: _dense(kwargs[name])})


def _with_short_drafts(vllm_verify: Any) -> Any:
    """A draft shorter than K, as a grammar or the end of the context makes, leaves its inputs in
    the wrong columns of the convolution's state. That gives wrong tokens or ends the engine."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import _unpacked_conv_weight

    def verify(layer: Any, batch: Any, qkv: Any, b: Any, a: Any, *states: Any) -> Any:
        windows, recurrent, width, columns = states  # windows: [slot, channel, column]
        count = batch.num_spec_decodes
        bounds = batch.spec_query_start_loc[: count + 1].int()
        if len(qkv) == count * (columns - width + 2):
            return vllm_verify(layer, batch, qkv, b, a, *states)
        slots = batch.spec_state_indices_tensor[:count].int().contiguous()
        accepted = batch.num_accepted_tokens[:count].int()
        weight, convolved = _unpacked_conv_weight(layer)[:, None], []
        steps = qkv.split(bounds.diff().tolist())
        for slot, kept, step in zip(slots[:, 0].tolist(), accepted.tolist(), steps, strict=True):
            inputs = torch.hstack([windows[slot, :, kept - 1 : kept + width - 2], step.T])
            windows[slot, :, : inputs.shape[1] - 1] = inputs[:, 1:]
            convolved.append(torch.conv1d(inputs, weight, layer.conv1d.bias, groups=len(weight)).T)
        mixed = torch.vstack(convolved)
        mixed = torch.nn.functional.silu(mixed) if layer.activation == "silu" else mixed
        q, k, v = (part[0] for part in layer.rearrange_mixed_qkv(mixed))
        return ops.fused_sigmoid_gating_delta_rule_update_spec_cpu(
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
            q=q,
            k=k,
            v=v,
            a=a,
            b=b,
            initial_state_source=recurrent,
            spec_state_indices=slots,
            num_accepted_tokens=accepted,
            cu_seqlens=bounds,
            use_qk_l2norm_in_kernel=True,
        )

    return verify


ONE_TOKEN_PROMPTS = Patch(f"{_KERNELS}:_causal_conv1d_fwd_cpu", SUPPORTED, _with_dense_input)
ONE_TOKEN_CHUNKS = Patch(
    f"{_KERNELS}:ops.fused_sigmoid_gating_delta_rule_update_cpu", SUPPORTED, _with_dense_slots
)
SHORT_DRAFTS = Patch(f"{_KERNELS}:_spec_forward", ("0.32.0",), _with_short_drafts)
