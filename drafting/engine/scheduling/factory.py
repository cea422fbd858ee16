"""Where Paceline enters vLLM's engine process."""

from typing import Any

import msgspec
from vllm.v1.engine.core import EngineCore

from drafting.engine.patches.apply import attach
from drafting.engine.patches.failure_dump import FAILURE_DUMP
from drafting.engine.scheduling.scheduler import AsyncPacedScheduler, PacedScheduler
from drafting.engine.sourcing import Sourcing
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from drafting.sources.history import Answer


class Instructions(msgspec.Struct):
    """From a replica to its engine. vLLM's utility channel rebuilds an argument of this type."""

    plan: Plan | None
    drafters: tuple[Endpoint, ...]


class Answers(msgspec.Struct):
    answers: list[Answer]


def _share(core: Any, given: Answers) -> Any:
    return msgspec.to_builtins(core.scheduler.share(given.answers), builtin_types=[bytes])


def _exchange(core: Any, instructions: Instructions) -> Any:
    steps = core.scheduler.exchange(instructions.plan, instructions.drafters)
    return msgspec.to_builtins(steps, builtin_types=[bytes])


def create_scheduler(*, vllm_config: Any, **kwargs: Any) -> PacedScheduler:
    """Given as `scheduler_cls`: vLLM decides on async scheduling only after that is named."""
    attach(EngineCore, "paceline_exchange", _exchange)
    attach(EngineCore, "paceline_share", _share)
    FAILURE_DUMP.apply()
    overlaps = vllm_config.scheduler_config.async_scheduling
    if not (sourcing := Sourcing.of(vllm_config)):
        kind = AsyncPacedScheduler if overlaps else PacedScheduler
        return kind(vllm_config=vllm_config, **kwargs)
    # These load numba, over which vLLM's CPU platform trips if it is there before the worker.
    from drafting.engine.scheduling.device_drafts import AsyncDeviceScheduler, DeviceScheduler
    from drafting.engine.scheduling.host_drafts import DRAFT_AFTER_STEP, ColocatedScheduler
    from drafting.engine.scheduling.remote_drafts import SeparateScheduler

    kwargs |= {"vllm_config": vllm_config, "sourcing": sourcing}
    if sourcing.on_device:
        return AsyncDeviceScheduler(**kwargs) if overlaps else DeviceScheduler(**kwargs)
    if sourcing.is_separate:
        return SeparateScheduler(**kwargs)
    DRAFT_AFTER_STEP.apply()
    return ColocatedScheduler(**kwargs)
