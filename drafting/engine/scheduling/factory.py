"""Where Paceline enters vLLM's engine process."""

from typing import Any

import msgspec
from vllm.v1.engine.core import EngineCore

from drafting.engine.options import OUTSIDE_DRAFTS
from drafting.engine.patches.apply import attach
from drafting.engine.scheduling.remote_drafts import SeparateScheduler
from drafting.engine.scheduling.scheduler import AsyncPacedScheduler, PacedScheduler
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint


class Instructions(msgspec.Struct):
    """From a replica to its engine. vLLM's utility channel rebuilds an argument of this type."""

    plan: Plan | None
    drafters: tuple[Endpoint, ...]


def _exchange(core: Any, instructions: Instructions) -> Any:
    steps = core.scheduler.exchange(instructions.plan, instructions.drafters)
    return msgspec.to_builtins(steps, builtin_types=[bytes])


def create_scheduler(*, vllm_config: Any, **kwargs: Any) -> PacedScheduler:
    """Given as `scheduler_cls`: vLLM decides on async scheduling only after that is named."""
    attach(EngineCore, "paceline_exchange", _exchange)
    if OUTSIDE_DRAFTS in vllm_config.additional_config:
        return SeparateScheduler(vllm_config=vllm_config, **kwargs)
    if vllm_config.scheduler_config.async_scheduling:
        return AsyncPacedScheduler(vllm_config=vllm_config, **kwargs)
    return PacedScheduler(vllm_config=vllm_config, **kwargs)
