"""From an `EngineSpec` to the options of `vllm serve`. Loads no vLLM."""

import json
import os
from collections.abc import Mapping
from typing import Any

from drafting.engine.graphs.options import add_graph_options
from drafting.engine.rocm import rocm_options
from drafting.engine.support.old_flags import GONE_SPECULATIVE, MOVED
from drafting.engine.versions import release
from drafting.spec import EngineSpec

# Keys of vLLM's `additional_config`, which our workers read.
INT8_DRAFTS = "paceline_int8_drafts"
OFFERS_ZERO = "paceline_offers_zero"
IS_DRAFTER = "paceline_is_drafter"
OUTSIDE_DRAFTS = "paceline_outside_drafts"
SOURCES_KEY = "paceline_sources"

TALLY_HEADER = "paceline"
"""Among a request's trace headers, it asks the scheduler for a `RequestTally`, and carries it."""

OUTSIDE_METHOD = "paceline_outside"
SCHEDULER = "drafting.engine.scheduling.factory.create_scheduler"
CPU_WORKER = "drafting.engine.workers.cpu.CpuWorker"
GPU_WORKER = "drafting.engine.workers.gpu.GpuWorker"
_DEFAULT_TOKENS_A_STEP = {True: 2048, False: 8192}
"""The least that vLLM chooses for `max_num_batched_tokens`, on a CPU and on a server's GPU."""

_HTTP = "Ray Serve does the listening; set it under the top-level http_options"
OWNED_OPTIONS = {
    "model": "set target.model instead",
    "tensor_parallel_size": "set target.tensor_parallel_size instead",
    **dict.fromkeys(
        ("speculative_config", "spec_method", "spec_model", "spec_tokens"),
        "describe speculation under drafter instead",
    ),
    "scheduler_cls": "Paceline tunes K through its own scheduler; remove it",
    "config": "copy that file's options into engine_args",
    "api_key": "Ray logs args, so put PACELINE_API_KEY or VLLM_API_KEY in the environment",
    "hf_token": "Ray logs args, so set HF_TOKEN in the environment instead",
    "uds": "Ray Serve does the listening, and only on a port; remove it",
    **dict.fromkeys(("host", "port", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs"), _HTTP),
}
"""Options of `vllm serve` that do not belong in `engine_args`, each with what to do instead."""

OWNED_SPECULATIVE_OPTIONS = {
    **{key: f"set drafter.{key} instead" for key in ("method", "model", "num_speculative_tokens")},
    "num_speculative_tokens_per_batch_size": "the tuner sets K; limit it with autotune.lengths",
    "disable_by_batch_size": "the tuner lowers K under load; remove it",
    "tensor_parallel_size": "the drafter follows target.tensor_parallel_size; remove it",
}

RETIRED_OPTIONS = {
    **{
        old: OWNED_SPECULATIVE_OPTIONS.get(key, f"set drafter.speculative_args.{key} instead")
        for old, new in MOVED.items()
        if "." not in old and (key := new.removeprefix("speculative_config.")) != new
    },
    "speculative_model": "set drafter.model instead, and drafter.method to draft_model or another",
    **dict.fromkeys(
        GONE_SPECULATIVE,
        "vLLM no longer has it, and speculation is described under drafter; remove it",
    ),
}
"""The flags for speculation that `vllm serve` once had, each with what to do instead."""


def _vllm_method(spec: EngineSpec, method: str) -> str:
    """Beside V1, vLLM schedules `ngram` synchronously, though V2 runs it as it does `ngram_gpu`.
    V1's own `ngram_gpu` cannot change K."""
    if method != "ngram" or spec.on_cpu or not release().has_v1_runner:
        return method
    splits_batches = spec.engine_args.get("enable_dbo") or spec.whole_number("ubatch_size", 1) > 1
    on_v1 = splits_batches or os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0"
    return method if on_v1 else "ngram_gpu"


def plain_options(spec: EngineSpec, k: int) -> dict[str, Any]:
    """The same target and drafter on vLLM alone, at a fixed K. At 0 there is no drafter."""
    options = {
        "model": spec.model,
        "tensor_parallel_size": spec.tensor_parallel_size,
        "max_num_seqs": spec.max_num_seqs,
        **{key: value for key, value in spec.engine_args.items() if value is not None},
    }
    if spec.stages > 1:
        options.setdefault("pipeline_parallel_size", spec.stages)
    if spec.least_tokens_a_step > _DEFAULT_TOKENS_A_STEP[spec.on_cpu]:
        options.setdefault("max_num_batched_tokens", spec.least_tokens_a_step)
    if spec.speculation and spec.on_amd:  # also at 0, so that peers have the same kernels
        options |= rocm_options(spec.engine_args, spec.speculation.speculative_args)
    if spec.speculation and k:
        drafter = spec.speculation
        options["speculative_config"] = {
            "method": _vllm_method(spec, drafter.method),
            **({"model": drafter.model} if drafter.model else {}),
            "num_speculative_tokens": k,
            **drafter.speculative_args,
        }
    return options


def paceline_options(spec: EngineSpec) -> dict[str, Any]:
    drafter = spec.speculation
    options = plain_options(spec, drafter.max_k if drafter else 0)
    options["scheduler_cls"] = SCHEDULER
    if spec.on_cpu:
        options.setdefault("worker_cls", CPU_WORKER)
    if spec.spans_nodes:
        options["distributed_executor_backend"] = "ray"
    elif spec.devices > 1:
        # Inside a placement group vLLM would pick Ray, and ask again for the replica's own GPUs.
        options.setdefault("distributed_executor_backend", "mp")
    if drafter and (drafter.separate or drafter.method == "lookup"):
        # vLLM is to load no drafter. With `ngram_gpu` it keeps async scheduling.
        method = "ngram" if drafter.separate or spec.on_cpu else "ngram_gpu"
        method = OUTSIDE_METHOD if release(spec.on_cpu).takes_custom_methods else method
        options["speculative_config"] = {"method": method, "num_speculative_tokens": drafter.max_k}
    if drafter and (drafter.separate or not spec.why_vllm_drafts_alone):
        options[f"additional_config.{SOURCES_KEY}"] = {
            "max_k": drafter.max_k,
            "max_tokens": drafter.copy_tokens,
            "history": drafter.history,
            "has_drafter": drafter.method != "lookup",
        }
    if drafter and drafter.separate:
        options[f"additional_config.{OUTSIDE_DRAFTS}"] = 1
        options["async_scheduling"] = False  # a step cannot be planned before its drafts are in
    if drafter:
        add_graph_options(options, spec, drafter)
        if 0 in drafter.lengths:
            options[f"additional_config.{OFFERS_ZERO}"] = 1
        if not spec.on_cpu:
            options["worker_cls"] = spec.engine_args.get("worker_cls") or GPU_WORKER
        elif drafter.int8 and drafter.method == "draft_model" and not drafter.separate:
            # Here it also becomes part of vLLM's key for compiled models.
            options[f"additional_config.{INT8_DRAFTS}"] = 1
    return options


def hf_overrides(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """Written as a mapping, as JSON or with dots. vLLM's parser reports a malformed one."""
    try:
        given = merge_dotted(engine_args).get("hf_overrides") or {}
        given = json.loads(given) if isinstance(given, str) else given
    except (ValueError, TypeError, AttributeError):
        return {}
    return given if isinstance(given, dict) else {}


def merge_dotted(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fold `a.b: 1` into `a: {b: 1}`. On a command line, vLLM would let one replace the other."""
    merged: dict[str, Any] = json.loads(
        json.dumps({k: v for k, v in options.items() if "." not in k})
    )
    for key in (key for key in options if "." in key):
        *parents, leaf = key.split(".")
        node = merged
        for parent in parents:
            child = node.get(parent) or {}
            node[parent] = json.loads(child) if isinstance(child, str) else child
            node = node[parent]
        node[leaf] = options[key]
    return merged
