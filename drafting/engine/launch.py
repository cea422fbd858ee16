"""Starts an engine for this process. Loads vLLM only once the environment is ready for it."""

import asyncio
import os
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

from drafting.engine.cpu.preload import loading_vllm
from drafting.engine.cpu.setup import CpuShare, set_up_cpu
from drafting.engine.options import paceline_options
from drafting.environment import BOUND_CORES, QUIET_ENVIRONMENT
from drafting.errors import WARNING_PREFIX, PacelineError
from drafting.spec import EngineSpec

if TYPE_CHECKING:
    from drafting.engine.server import Engine


async def start_engine(spec: EngineSpec, share: CpuShare | None) -> "Engine":
    """`share` is given on a CPU."""
    options = paceline_options(spec)
    os.environ.update(QUIET_ENVIRONMENT | os.environ)
    if share:
        options, added = await asyncio.to_thread(
            set_up_cpu, options, os.environ, spec.devices, share
        )
        os.environ.update(added)
    forked = BOUND_CORES not in os.environ and options.get("enforce_eager") is True
    with loading_vllm(engine_too=forked) if share else nullcontext():
        from drafting.engine.server import Engine

    engine = await Engine.start(options, staged=spec.spans_nodes)
    drafter = spec.speculation
    expected = drafter and drafter.copy_tokens and not spec.why_vllm_drafts_alone
    if drafter and expected and not engine.looks_up and not engine.held:
        problem = "with these options vLLM uses its V1 runner, which has no lookups on a GPU"
        if drafter.method == "lookup":
            await engine.close()
            raise PacelineError(f"drafter.method: {problem}; use `method: ngram`")
        print(f"{WARNING_PREFIX}drafter.lookup: {problem}", file=sys.stderr, flush=True)
    return engine
