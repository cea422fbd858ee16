"""vLLM's own choice of backends on ROCm, in a process that only claims to have such a GPU."""

import itertools
import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

from drafting.engine.cpu.environment import cpu_environment, usable_cores
from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.engine.options import paceline_options, plain_options
from serve.config import Config
from tests.engine.interpreter import interpret_triton, interpreted_path
from tests.engine.scenario import RESULT, generate, prompts

LAYERS = {
    "plain": {},
    "wide": {"head_size": 256},
    "windowed": {"has_sliding_window": True},
    "block of 128": {"block_size": 128},
    "fp8": {"kv_cache_dtype": "fp8"},
    "e5m2": {"kv_cache_dtype": "fp8_e5m2"},
    "non-causal": {"use_non_causal": True},
    "encoder": {"attn_type": "encoder_only"},
    "sinks": {"has_sink": True, "head_size": 64},
    "MLA": {"use_mla": True, "head_size": 576},
}
GRID = {
    "head_size": (16, 64, 72, 128, 256, 512),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e5m2"),
    "block_size": (None, 8, 128),
    **dict.fromkeys(("has_sink", "use_non_causal", "use_kv_connector"), (False, True)),
    "use_adaptive_verification": (False, True),
}


def load_rocm(arch):
    import torch
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    device = SimpleNamespace(gcnArchName=arch)
    sys.modules.setdefault("vllm._C", None)  # a CPU's other kernels may have taken its names
    with patch.object(torch.cuda, "get_device_properties", lambda *_: device):
        from vllm.platforms import rocm
    return rocm


def choices(arch):
    """For each kind of layer, with AITER off and on: vLLM's backend and ours."""
    import torch
    from vllm import _aiter_ops
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from drafting.engine.workers.rocm import backend_order

    platform, names = load_rocm(arch).RocmPlatform, {}
    for backend in Backend:
        names[backend.value] = backend.name
    usual = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)

    def choose(layer, named=None):
        try:
            return names[platform.get_attn_backend_cls(named, usual._replace(**layer))]
        except ValueError:
            return None

    def both(*args):
        theirs = choose(*args)
        with backend_order():
            return theirs, choose(*args)

    grid = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    found = {}
    for aiter in ("off", "on"):
        with (
            patch.object(_aiter_ops, "is_aiter_found_and_supported", lambda: True),
            patch.object(_aiter_ops.rocm_aiter_ops, "_AITER_ENABLED", aiter == "on"),
        ):
            found[aiter] = {name: both(layer) for name, layer in LAYERS.items()}
            found[aiter]["named"] = both({}, Backend.ROCM_ATTN)
            found[aiter]["grid"] = list({both(layer) for layer in grid})
    return found


def start(args, plain, on_rocm):
    """An engine with an AMD GPU's options, on the V2 runner. Its worker is the CPU's with the
    GPU's before it, and with `on_rocm` it asks ROCm's platform for attention backends."""
    spec = Config.model_validate(args).engine_spec()
    options = plain_options(spec, spec.speculation.max_k) if plain else paceline_options(spec)
    name = options.get("worker_cls", "Worker").rpartition(".")[2]
    options["worker_cls"] = f"tests.engine.as_rocm_workers.{name}{'OnRocm' * on_rocm}"
    cores = usable_cores()[: spec.devices]
    os.environ.update(cpu_environment(options, os.environ, cores, spec.devices))
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONPATH": interpreted_path()}
    from vllm import EngineArgs, LLMEngine

    from drafting.engine.arguments import Arguments

    INSPECT_MODELS_HERE.apply()
    return LLMEngine.from_engine_args(EngineArgs.from_cli_args(Arguments().parse(options)))


def serve(args, plain=False, on_rocm=False):
    engine = start(args, plain, on_rocm)
    requests = [(prompt, {"temperature": 0, "max_tokens": 12}) for prompt in prompts()[:2]]
    tokens = generate(engine, requests)
    metrics = {metric.name.removeprefix("vllm:"): metric for metric in engine.get_metrics()}
    accepted = metrics["spec_decode_num_accepted_tokens_per_pos"].values
    found = {"tokens": tokens, "accepted": accepted, **engine.collective_rpc("findings")[0]}
    engine.engine_core.shutdown()
    return found


def main(job, **args):
    interpret_triton()
    result = {"choices": choices, "serve": serve}[job](**args)
    print("\n" + RESULT + json.dumps(result), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
