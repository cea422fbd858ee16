"""Starts an engine as a replica does, with a fault if one is named, and prints its self-test."""

import asyncio
import json
import sys
from dataclasses import asdict

from drafting.engine.cpu.setup import CpuShare
from drafting.engine.launch import start_engine
from drafting.errors import PacelineError
from serve.config import Config
from tests.engine.scenario import RESULT


async def outcome(engine, lengths):
    try:
        return asdict(await engine.prove(lengths))
    except PacelineError as error:
        return str(error)


async def main(args, trials, unheld=False, breaks=False):
    """`trials` are lists of K values, each for one self-test."""
    engine = await start_engine(Config.model_validate(args).engine_spec(), CpuShare(0, 2))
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
