"""Starts an engine as a replica does, runs canned prompts alone and beside a user's request, and
prints what was recorded and what vLLM has counted."""

import asyncio
import json
import sys
from dataclasses import astuple, replace

from drafting.counts import first_drafts
from drafting.engine.cpu.setup import CpuShare
from drafting.engine.launch import start_engine
from drafting.plan import Band, Plan, Probe
from serve.config import Config
from tests.engine.device import placed
from tests.engine.scenario import RESULT

TOKENS = 150
_COUNTERS = ("request_success", "generation_tokens", "spec_decode_num_draft_tokens")
PLANS = {
    "pinned at 0": Plan.fixed(0),
    "pinned at 2": Plan.fixed(2),
    "tuned to 0": Plan((Band(0, (Probe(1, 10**6, 10**6),)),) * len(Plan.fixed(0).bands)),
}


def counters():
    from prometheus_client import REGISTRY

    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return [sum(s.value for s in samples if s.name == f"vllm:{n}_total") for n in _COUNTERS]


async def user(engine, beside=None):
    """`beside` starts once the user's request is decoding."""
    from vllm import SamplingParams

    params, task = SamplingParams(temperature=0, ignore_eos=True, max_tokens=TOKENS), None
    async for output in engine.client.generate("abc", params, "cmpl-user"):  # noqa: B007
        task = task or (beside and asyncio.create_task(beside))
    if task:
        await task
    return list(output.outputs[0].token_ids)


async def observed(engine, plan, work):
    await engine.exchange(replace(plan))
    before = counters()
    tokens = await work
    steps = await engine.exchange(None)
    users, canned = ([step for step in steps if step.canned == kind] for kind in (False, True))
    return {
        "tokens": tokens,
        "user_tokens": sum(len(step.accepted) + sum(step.accepted) for step in users),
        "user_drafts": sum(sum(step.drafted) for step in users),
        "canned_first_drafts": astuple(first_drafts(canned)),
        "shared_steps": sum(step.disturbed for step in canned),
        "counted": [after - was for was, after in zip(before, counters(), strict=True)],
    }


async def main(args):
    spec = Config.model_validate(placed(args)).engine_spec()
    engine = await start_engine(spec, CpuShare(0, 2) if spec.on_cpu else None)
    await engine.warm_up()
    zero = PLANS["pinned at 0"]
    found = {
        "alone": await observed(engine, zero, engine.exercise(3)),
        "not insisted on": await observed(engine, zero, user(engine, engine.exercise(3))),
    }
    for name, plan in PLANS.items():
        found[name] = await observed(engine, plan, user(engine, engine.exercise(3, True)))
    found["history"] = len(await engine.share([]))
    print("\n" + RESULT + json.dumps(found), flush=True)
    await engine.close()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
