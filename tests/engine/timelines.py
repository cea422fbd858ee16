"""Runs real vLLM by a clock that only its models' passes advance, and prints the steps' times."""

import json
import sys

from drafting import Plan
from drafting.engine.patches.apply import override
from drafting.plan import BATCH_GRID, Band, Probe
from tests.engine import scenario

# For a pass of the target, a token in it, and a pass of the drafter: (launching, running).
MACHINES = {
    "slow device": ((1, 100), (0, 7), (1, 30)),
    "slow host": ((100, 10), (0, 1), (30, 2)),
    "host that is slow at a high K": ((20, 100), (0, 2), (45, 5)),
}
PROBES = ((3, 0), (0, 3))
"""The K believed best, and the one that is tried."""


class Machine:
    """A host that launches work, and a device that runs it in order."""

    def __init__(self, worker):
        from vllm.v1.worker.gpu.async_utils import AsyncOutput

        self.host = self.device = 0.0
        self.prices, machine = MACHINES["slow device"], self

        class Event:
            def record(self):
                self.at = max(machine.host, machine.device)

            def elapsed_time(self, later):
                return 1000 * (later.at - self.at)

        def copying(own):
            def start_copy(output, **kwargs):
                own(output, **kwargs)
                output.ready_at = max(self.host, self.device)

            return start_copy

        def waiting(own):
            def get_output(output):
                self.host = max(self.host, output.ready_at)
                return own(output)

            return get_output

        worker._clock.new_event, worker._clock.host_clock = Event, lambda: self.host
        worker._clock._sampled = None  # that of the warm-up
        runner = worker.model_runner
        runner.model.register_forward_pre_hook(self.verify, with_kwargs=True)
        runner.speculator.model.register_forward_pre_hook(lambda *_: self.work(*self.prices[2]))
        if worker.parallel_config.world_size == 1:  # otherwise another thread waits
            override(AsyncOutput, "__init__", copying)
            override(AsyncOutput, "get_output", waiting)

    def verify(self, _model, _args, inputs):
        (launch, run), (_, token), _ = self.prices
        self.work(launch, run + token * len(inputs["positions"]))

    def work(self, launch, run):
        self.host += launch
        self.device = max(self.device, self.host) + run


def install(worker):
    worker.worker.machine = Machine(worker.worker)


def play(engine, plan, steps):
    scheduler = engine.engine_core.engine_core.scheduler
    scheduler.exchange(plan)
    for _ in range(steps):
        engine.step()
    return scheduler.exchange(None)


def probed(engine, best, k, clock=lambda: 0):
    """By the host's clock, a step of a long run at the best K. Then a probe's timed steps."""
    play(engine, Plan.fixed(best), 4)
    began = clock()
    play(engine, Plan.fixed(best), 1)
    period, bands = clock() - began, [Band(best, (Probe(k, 0, 10**6),)) for _ in BATCH_GRID]
    engine.engine_core.engine_core.scheduler.recorder.plan.since_probe = 100
    steps = play(engine, Plan(tuple(bands)), 6)
    return period, [(step.k, round(step.seconds), step.mix.passes) for step in steps if step.timed]


def main(args):
    in_process = args["target"].get("tensor_parallel_size", 1) == 1
    engine = scenario.start(args, "async")
    from vllm import SamplingParams

    core = engine.engine_core.engine_core
    core.model_executor.collective_rpc(install)
    params = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True)
    engine.add_request("0", {"prompt_token_ids": [5, 6, 7]}, params)
    result = {}
    if in_process:
        machine = core.model_executor.driver_worker.worker.machine
        recorder = core.scheduler.recorder
        recorder._clock = clock = lambda: machine.host
        for name, machine.prices in MACHINES.items():
            result[name] = [probed(engine, *probe, clock) for probe in PROBES]
        machine.prices = MACHINES["slow host"]
        override(recorder, "finished", lambda own: lambda *given: own(*given[:-1]))
        result["no device clock"] = probed(engine, *PROBES[0])[1]
        recorder._launches, recorder._launched_ahead = False, 0
        result["launch ignored"] = probed(engine, *PROBES[0])[1]
    else:
        result["probes"] = [probed(engine, *probe)[1] for probe in PROBES]
    print("\n" + scenario.RESULT + json.dumps(result), flush=True)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
