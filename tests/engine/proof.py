"""Starts an engine as a replica does, with a fault if one is named, and prints its self-test."""

import asyncio
import json
import os
import sys
from dataclasses import asdict

from drafting.engine.cpu.setup import CpuShare
from drafting.engine.launch import start_engine
from drafting.errors import PacelineError
from serve.config import Config
from tests.engine.device import ENGINES_FILE, describe, placed, vouch_for
from tests.engine.scenario import RESULT


async def outcome(engine, lengths):
    try:
        return asdict(await engine.prove(lengths))
    except PacelineError as error:
        return str(error)


async def main(args, trials, unheld=False, breaks=False):
    """`trials` are lists of K values, each for one self-test."""
    spec = Config.model_validate(placed(args)).engine_spec()
    if ENGINES_FILE:  # for `describe` to reach this engine's own process
        os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    engine = await start_engine(spec, CpuShare(0, 2) if spec.on_cpu else None)
    if ENGINES_FILE:
        vouch_for((await engine.client.collective_rpc(describe))[0], is_async=True)
    await engine.warm_up()
    if unheld:
        engine.held = None
    results = [await outcome(engine, lengths) for lengths in trials]
    if breaks:
        engine.client.engine_core.add_request_async = lambda *_, **__: 1 / 0
        results.append(await outcome(engine, trials[0]))
    print("\n" + RESULT + json.dumps(results), flush=True)
    await engine.close()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
