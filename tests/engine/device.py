"""What changes where the engine tests run on a GPU, as they do under `make test-gpu`."""

import copy
import json
import os

GPU = os.environ.get("PACELINE_TEST_ACCELERATOR")
LONE_GPU = os.environ.get("PACELINE_TEST_GPUS") == "1"
ENGINES_FILE = os.environ.get("PACELINE_TEST_ENGINES")


def placed(args, accelerator=GPU):
    """An application's `args` on that accelerator, with graphs.

    Texts are compared exactly, which only float32 allows, and of the attention backends of both
    makers only Triton's takes it. Any other dtype gets the backend that a user would get.
    """
    if not accelerator:
        return args
    args = copy.deepcopy(args)
    target, drafter = args["target"], args.get("drafter", {})
    target["accelerator"] = accelerator
    target["engine_args"].setdefault("max_num_seqs", 8)  # or capturing graphs takes minutes
    exact = target["engine_args"]["dtype"] == "float32"
    backend = {"attention_backend": "TRITON_ATTN"} if exact else {}
    for section in (target, drafter):
        if "engine_args" in section:  # several engines share the GPU
            section["engine_args"] |= {"enforce_eager": False, "gpu_memory_utilization": 0.1}
            section["engine_args"] |= backend
    if "engine_args" not in drafter and drafter.get("method") not in (None, "ngram", "lookup"):
        drafter["speculative_args"] = drafter.get("speculative_args", {}) | backend
    return args


def method_of(config):
    """To vLLM 0.32, separate drafters and `lookup` are n-gram drafting."""
    from drafting.engine.sourcing import Sourcing

    sourcing, speculation = Sourcing.of(config), config.speculative_config
    if sourcing and (sourcing.is_separate or not sourcing.has_drafter):
        return "separate" if sourcing.is_separate else "lookup"
    return speculation.method if speculation else "none"


def describe(worker):
    """What an engine really runs, as its worker sees it."""
    config, runner = worker.vllm_config, worker.model_runner
    graphs = getattr(runner, "cudagraph_manager", None)
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    return {
        "model": os.path.basename(config.model_config.model),
        "method": method_of(config),
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "ranks": config.parallel_config.world_size,
        "attention": ", ".join(sorted(backends)),
        "graph mode": config.compilation_config.cudagraph_mode.name,
        "full graphs": len(graphs.graphs) if graphs else 0,
        "async": bool(config.scheduler_config.async_scheduling),
    }


def vouch_for(engine, is_async, on_a_gpu=GPU):
    """Put what `describe` gave into the report, and fail unless it is what users' GPUs run."""
    if ENGINES_FILE:
        with open(ENGINES_FILE, "a") as file:
            print(json.dumps(engine), file=file)
    if on_a_gpu:
        assert engine["full graphs"], f"vLLM captured no full graph: {engine}"
        assert engine["async"] == is_async, f"async scheduling should be {is_async}: {engine}"


def suits_a_gpu(test):
    """Whether it is marked so, or its parameters run an engine as a GPU does."""
    params = test.callspec.params if hasattr(test, "callspec") else {}
    if params.get("options") == "lora":  # vLLM's kernels for it take no float32
        return False
    if params.get("pair") == "hybrid" and "played" in test.fixturenames:
        return False  # it runs in bfloat16, and drafts after a pause are compared exactly
    usual_runner = "V2" if params.get("pair") == "separate" else "async"
    return bool(test.get_closest_marker("gpu")) or params.get("runner") == usual_runner
