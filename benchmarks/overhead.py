"""What the control loop costs: `python -m benchmarks.overhead`.

The engine's side is our real scheduler class on vLLM's real output types. The Autotuner's side is
the real actor on a real Ray, with this process standing in for every replica.
"""

import json
import os
import time
from dataclasses import replace

import numpy as np
import psutil

from cluster.live.local import local_ray
from drafting import Step, Tuner
from drafting.engine.scheduling.recorder import Recorder
from drafting.environment import LOCAL_ENVIRONMENT
from drafting.fleet import Replica, Report
from drafting.sources import SOURCES
from drafting.step import Mix, Score

LENGTHS = (0, 1, 2, 3, 4, 5, 6, 7)
BATCH, REPLICAS, STEPS_A_SECOND, REPORT_SECONDS, LOAD_SECONDS = 256, 64, 100, 0.35, 14


def microseconds_a_step(repeats: int = 4000) -> float:
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    from drafting.engine.scheduling.scheduler import PacedScheduler

    names = [f"chatcmpl-{n:032x}" for n in range(BATCH)]
    scheduled = SchedulerOutput.make_empty()
    scheduled.num_scheduled_tokens = dict.fromkeys(names, 4)
    scheduled.scheduled_spec_decode_tokens = {name: [1, 2, 3] for name in names}
    sampled = [[7] * (1 + n % 4) for n in range(BATCH)]
    result = ModelRunnerOutput(names, {name: n for n, name in enumerate(names)}, sampled)
    scheduler = PacedScheduler.__new__(PacedScheduler)  # recording reads only these two
    scheduler.requests = {name: Request(name, [1] * 500, SamplingParams(), None) for name in names}
    scheduler.recorder = Recorder(3)
    scheduler.recorder.follow(Tuner(LENGTHS).plan())

    started = time.perf_counter()
    for _ in range(repeats):
        scheduler.recorder.scheduled(scheduler.recorder.plan.choose(BATCH))
        scheduler.record(scheduled, result)
    scheduler.exchange(None)
    return 1e6 * (time.perf_counter() - started) / repeats


def actor_load() -> str:
    import ray

    from serve.deployments.autotuner import Autotuner

    rng = np.random.default_rng(0)

    def step() -> Step:
        batch, k = int(rng.integers(128, BATCH + 1)), int(rng.choice([3] * 18 + [2, 4]))
        accepted = np.minimum(rng.geometric(0.3, batch) - 1, k).astype(np.uint8).tobytes()
        prompts = int(rng.integers(32, 513, rng.poisson(3)).sum())
        seconds = (0.01 + 1e-5 * prompts) * rng.lognormal(0, 0.05)
        sources = rng.choice(len(SOURCES), batch, p=[0.8, 0.1, 0.1, 0]).astype(np.uint8).tobytes()
        tried = bytes(min(right + 1, k) for right in accepted)
        mix = Mix(sources, k * batch, k, score=Score(tried, accepted))
        return Step(k, seconds, accepted, bytes([k]) * batch, prompts, 500 * batch, mix=mix)

    steps = [step() for _ in range(round(STEPS_A_SECOND * REPORT_SECONDS))]
    report = Report(Replica("", "node", "MI355X"), steps)
    reports = [replace(report, replica=Replica(str(n), "node", "MI355X")) for n in range(REPLICAS)]
    config = {
        "target": {"model": "target", "accelerator": "MI355X"},
        "drafter": {"method": "eagle3", "model": "drafter", "num_speculative_tokens": LENGTHS[-1]},
        "autotune": {"lengths": LENGTHS},
    }
    with local_ray(show_logs=False):
        actor = Autotuner.remote(json.dumps(config))
        process = psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))
        rounds, resident = round(LOAD_SECONDS / REPORT_SECONDS), []
        started, cpu = time.monotonic(), sum(process.cpu_times()[:2])
        for n in range(1, rounds + 1):
            ray.get([actor.report.remote(report) for report in reports])
            resident.append(process.memory_info().rss >> 20)
            time.sleep(max(0, started + n * REPORT_SECONDS - time.monotonic()))
        seconds = time.monotonic() - started
        busy = (sum(process.cpu_times()[:2]) - cpu) / seconds
    return (
        f"{rounds * REPLICAS * len(steps) / seconds:,.0f} steps a second from {REPLICAS} replicas "
        f"took {busy:.0%} of a core; {resident[rounds // 2]} MiB halfway, {resident[-1]} at the end"
    )


if __name__ == "__main__":
    os.environ.update(LOCAL_ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    print(f"Autotuner: {actor_load()}")
    print(f"Choosing K and recording at batch {BATCH}: {microseconds_a_step():.0f} µs a step")
