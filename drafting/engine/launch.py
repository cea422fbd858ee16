"""Starts an engine for this process. Loads vLLM only once the environment is ready for it."""

import asyncio
import os
from contextlib import nullcontext
from typing import TYPE_CHECKING

from drafting.engine.cpu.preload import loading_vllm
from drafting.engine.cpu.setup import CpuShare, set_up_cpu
from drafting.engine.options import paceline_options
from drafting.environment import BOUND_CORES, QUIET_ENVIRONMENT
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

    return await Engine.start(options, staged=spec.spans_nodes)
