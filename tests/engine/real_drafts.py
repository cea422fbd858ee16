"""Runs real vLLM with drafts that are padded or trimmed, and prints how each round was counted."""

import json
import sys
from collections import defaultdict
from dataclasses import astuple

from drafting import Plan, Tuner
from drafting.counts import Totals
from drafting.engine.patches.apply import override
from drafting.engine.scheduling.wishes import Wishes
from drafting.sources import DRAFTER
from tests.engine import scenario
from tests.engine.mixed_sources import play

K = 4


def watch_target(runner):
    """For each request, the positions beyond the first that each step gave the target."""
    given = defaultdict(list)

    def watching(own):
        def sample(hidden_states, batch, *args):
            for name, length in zip(batch.req_ids, batch.query_start_loc.diff(), strict=False):
                given[name[0]].append(int(length) - 1)
            return own(hidden_states, batch, *args)

        return sample

    override(runner, "sample", watching)
    return given


def watch_batches(scheduler):
    """The requests that each step counts."""
    batches = []
    override(scheduler, "mix", lambda own: lambda *args: batches.append(args[-1]) or own(*args))
    return batches


def main(args):
    engine = scenario.start(args, "async")
    core = engine.engine_core.engine_core
    runner = core.model_executor.driver_worker.worker.model_runner
    if trimming := runner.adaptive_verification:  # at these prices only the likelier drafts pay
        trimming.set_cost_curves([(1, 1.0)], [(n, 9.0 + n) for n in range(1, 40)])
    given, batches, rounds = watch_target(runner), watch_batches(core.scheduler), defaultdict(list)
    core.scheduler.exchange(Plan.fixed(K))
    prompts = dict(zip("abcd", scenario.prompts(), strict=True))
    found = play(engine, {name: (prompt, 40, None, Wishes()) for name, prompt in prompts.items()})
    steps = core.scheduler.exchange(None)
    for names, step in zip(batches, steps, strict=True):
        sources = step.mix.sources if step.mix else [DRAFTER] * len(names)
        for name, *counts in zip(names, sources, step.drafted, step.accepted, strict=True):
            rounds[name[0]].append(counts)
    for name, prompt in prompts.items():
        found[name] |= {"prompt": prompt, "rounds": rounds[name], "given": given[name][1:]}
    totals, tuner = Totals.of(steps), Tuner([0, K])
    tuner.observe(steps)
    result = {
        "requests": found,
        "first_drafts": astuple(totals.first_drafts),
        "coverage": tuner.remember().coverage[0],
        "ours": [sum(totals.overall.drafted), sum(totals.overall.accepted)],
        "vllm": scenario.vllm_counts(engine)[1::2],
    }
    print("\n" + scenario.RESULT + json.dumps(result), flush=True)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
