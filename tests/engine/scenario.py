"""Runs real vLLM in this one process, with K changing at every step, and prints what happened.

A process for each scenario, since vLLM picks its model runner as it loads.
"""

import itertools
import json
import os
import pkgutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path

import msgspec
import numpy as np

from drafting import Plan
from drafting.counts import Totals
from drafting.engine.cpu.environment import cpu_environment, usable_cores
from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.engine.cpu.setup import CpuShare
from drafting.engine.drafter.process import DrafterProcess
from drafting.engine.options import SOURCES_KEY, paceline_options, plain_options
from drafting.engine.patches.apply import override
from drafting.engine.versions import release, vllm_release
from drafting.step import Mix
from serve.config import Config
from tests.engine.device import ENGINES_FILE, GPU, describe, placed, vouch_for
from tests.engine.interpreter import interpret_triton, interpreted_path
from tests.engine.mixed_sources import SALT, every_source
from tests.servers import HANG_SECONDS, eventually

ROOT = Path(__file__).parents[2]
RESULT = "RESULT "
TOP_K_MODULE = "vllm.v1.sample.ops.topk_topp_sampler"
K_CYCLE = (4, 0, 2, 3, 0, 0, 1, 4, 3)
# A cache too small for all four requests, and a token budget smaller than most prompts.
CRAMPED = {
    "max_model_len": 128,
    "block_size": 32,
    "num_gpu_blocks_override": 10,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 6,
    "enable_prefix_caching": False,
}


def in_a_process(module, environ=None, **job):
    """The result of the `main` of a module like this one."""
    command = [sys.executable, "-m", f"tests.engine.{module}", json.dumps(job)]
    done = subprocess.run(
        command, cwd=ROOT, env=environ, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert RESULT in done.stdout, done.stdout[-4000:] + done.stderr[-4000:]
    assert "Paceline could not" not in done.stdout, done.stdout[-4000:]
    assert "The lookup kernel failed" not in done.stdout, done.stdout[-4000:]
    return json.loads(done.stdout.partition(RESULT)[2].splitlines()[0])


def prompts():
    """Long enough to be chunked. Each repeats itself, so that n-gram lookup finds something."""
    rng = np.random.default_rng(1)
    return [rng.integers(0, 500, length).tolist() * 2 for length in (4, 13, 20, 27)]


class Restless(Plan):
    cycle = itertools.cycle(K_CYCLE)

    def choose(self, batch_size):
        return next(self.cycle)


def allow_async_scheduling():
    """vLLM's CPU platform turns it off, whatever vLLM would choose on a GPU. Without streams, a
    step is over when it is launched, but the scheduler still gets each result only after it has
    scheduled the next step."""
    from vllm.platforms import current_platform

    def keeping_it(check):
        def check_and_keep(config):
            chosen = config.scheduler_config.async_scheduling
            check(config)
            config.scheduler_config.async_scheduling = chosen

        return staticmethod(check_and_keep)

    override(type(current_platform), "check_and_update_config", keeping_it)


def allow_adaptive_verification():
    """vLLM wants full graphs for it, and times them. Its cost curves must be set instead."""
    import vllm.v1.worker.cpu.shm  # noqa: F401  # as a CPU's worker does, before the runner
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.spec_decode import adaptive_verification as adaptive

    override(VllmConfig, "_validate_adaptive_verification", lambda _: lambda config: None)
    override(model_runner, "resolve_adaptive_cudagraph_mode", lambda _: lambda mode, **_: mode)
    override(adaptive, "get_varlen_cudagraph_unsupported_backend", lambda _: lambda *_, **__: None)


def draft_as_v1_does_on_a_gpu(options):
    """With vLLM's own drafts alone, and with no pause at K=0."""
    from drafting.engine.pause import v1

    del options[f"additional_config.{SOURCES_KEY}"]
    override(v1, "pause_at_zero", lambda _: lambda runner: None)


def imitate_a_gpu(spec, options, runner):
    """As far as `runner` asks for that."""
    cores = usable_cores()[: spec.devices]
    os.environ.update(cpu_environment(options, os.environ, cores, spec.devices))
    if on_v2 := not runner.startswith("V1"):
        interpret_triton()
        if spec.devices > 1:
            os.environ["PYTHONPATH"] = interpreted_path()  # for the workers
    import drafting.engine.arguments  # noqa: F401  # it loads vLLM

    if on_v2:  # the interpreter cannot run the kernel of top_k and top_p
        override(pkgutil.resolve_name(TOP_K_MODULE), "HAS_TRITON", lambda _: False)
    # vLLM's CPU platform looks into every loaded module, and trips over this part of numba. A
    # server loads numba later, but other tests of this process may have done so already.
    if llvm := sys.modules.get("llvmlite.binding.ffi"):
        llvm.lib._fntab["__dict__"] = {}
    if runner.endswith("async"):
        allow_async_scheduling()
    if runner == "V1 async":
        draft_as_v1_does_on_a_gpu(options)
    if on_v2 and (speculation := options.get("speculative_config")):
        on_a_gpu = paceline_options(replace(spec, on_cpu=False))["speculative_config"]
        speculation["method"] = on_a_gpu["method"]
        if speculation.get("enable_adaptive_verification"):
            allow_adaptive_verification()


def start(args, runner, plain=False):
    """`runner` is V1, V1 async, V2, or async: V2 where vLLM itself must choose async scheduling."""
    spec = Config.model_validate(placed(args)).engine_spec()
    options = plain_options(spec, 0) if plain else paceline_options(spec)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    on_v2, is_async = not runner.startswith("V1"), runner.endswith("async")
    if not is_async:
        options["async_scheduling"] = False
    if not GPU:
        imitate_a_gpu(spec, options, runner)
    import vllm
    from vllm import EngineArgs, LLMEngine

    from drafting.engine.arguments import Arguments

    INSPECT_MODELS_HERE.apply()
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(Arguments().parse(options)))
    core = engine.engine_core.engine_core
    if ENGINES_FILE:
        vouch_for(core.model_executor.collective_rpc(describe)[0], is_async)
    assert vllm.__version__.partition("+")[0] == vllm_release()
    assert getattr(engine.vllm_config, "use_v2_model_runner", True) == on_v2
    assert bool(core.batch_queue_size > 1) == is_async
    return engine


def vllm_counts(engine):
    """Rounds with a draft, drafts verified, those accepted at each position, and in all."""
    metrics = {m.name.removeprefix("vllm:spec_decode_num_"): m for m in engine.get_metrics()}
    verified = "verified" if release().counts_verified_drafts else "draft"
    return [
        metrics["drafts"].value,
        metrics[f"{verified}_tokens"].value,
        metrics["accepted_tokens_per_pos"].values,
        metrics["accepted_tokens"].value,
    ]


def generate(engine, requests, ids=itertools.count()):  # noqa: B008
    from vllm import SamplingParams

    names, outputs = [], {}
    for prompt, sampling in requests:
        names.append(str(next(ids)))
        params = SamplingParams(ignore_eos=True, **sampling)
        engine.add_request(names[-1], {"prompt_token_ids": prompt, "cache_salt": SALT}, params)
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    return [list(outputs[name].outputs[0].token_ids) for name in names]


def is_in_use(drafter, scheduler):
    scheduler.exchange(None, [drafter.endpoint])
    return scheduler.remote._drafters[drafter.endpoint.id].usable


def let_drafters_read_prompts(remote):
    """A target never waits for that, so on a busy host a short run could end without drafts."""
    while any(s.priming_since and s.drafter.usable for s in remote._sequences.values()):
        assert remote._receive(HANG_SECONDS)


def start_restless(args, runner):
    """With its separate drafter, if it has one."""
    spec = Config.model_validate(placed(args)).drafter_spec()
    if not release().has_v1_runner:
        os.environ["PYTHONPATH"] = interpreted_path()  # for the drafter
    drafter = spec and DrafterProcess(spec, "drafter", "127.0.0.1", CpuShare(0, 2))
    engine = start(args, runner)
    scheduler = engine.engine_core.engine_core.scheduler
    scheduler.exchange(Restless.fixed(0))
    if drafter:  # it ends with this process
        scheduler.fixed_k_wait_seconds = HANG_SECONDS  # for every draft, however busy the host
        scheduler.drafter_process, remote = drafter, scheduler.remote
        override(remote, "ask", lambda ask: lambda *a: let_drafters_read_prompts(remote) or ask(*a))
        eventually(lambda: is_in_use(drafter, scheduler))
    return engine, scheduler


def main(args, runner, samples=0):
    engine, scheduler = start_restless(args, runner)
    greedy = {"temperature": 0, "max_tokens": 48}
    began = time.perf_counter()
    result = {"tokens": generate(engine, [(prompt, greedy) for prompt in prompts()])}

    steps = scheduler.exchange(None)
    result["timed_share"] = sum(step.seconds for step in steps) / (time.perf_counter() - began)
    result["mixed"] = every_source(engine, Restless.fixed(0), prompts(), result["tokens"])
    mixed_steps = scheduler.exchange(None)
    mixes = [step.mix for step in steps + mixed_steps]  # a replica refuses a field of another type
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(mixes), type=list[Mix | None]) == mixes
    overall = Totals.of(steps + mixed_steps).overall
    metrics = {metric.name.removeprefix("vllm:"): metric for metric in engine.get_metrics()}
    result |= {
        "vllm_version": sys.modules["vllm"].__version__,
        "verified_k": Counter(max(step.drafted) for step in steps if step.drafted),
        "first_drafts": astuple(Totals.of(steps).first_drafts),
        "deliveries": Counter(step.delivery for step in steps + mixed_steps if step.delivery),
        "prefill_steps": sum(step.prefill_tokens > 0 for step in steps),
        "preemptions": metrics["num_preemptions"].value,
    }
    if "drafter" in args:
        result["ours"] = [overall.drafted[0], sum(overall.drafted), list(overall.accepted)]
        del result["ours"][2][max(K_CYCLE) :]  # vLLM exports positions only up to K
        result["ours"].append(sum(overall.accepted))
        result["vllm"] = vllm_counts(engine)
    if samples:
        # top_k keeps the outcomes few enough to count.
        sampled = {"temperature": 1, "top_k": 3, "max_tokens": 4}
        seeds = range(samples * bool(overall.drafted), samples * (1 + bool(overall.drafted)))
        result["samples"] = generate(engine, [([5, 6, 7], sampled | {"seed": s}) for s in seeds])
        by_source = Totals.of(scheduler.exchange(None)).by_source
        result["sampled_drafts"] = [astuple(by_source[name]) for name in ("drafter", "history")]
    print("\n" + RESULT + json.dumps(result), flush=True)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
