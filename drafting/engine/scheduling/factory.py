"""Where Paceline enters vLLM's engine process."""

from typing import Any

import msgspec
from vllm.v1.engine.core import EngineCore

from drafting.engine.patches.apply import Patch, attach
from drafting.engine.scheduling.device_drafts import AsyncDeviceScheduler, DeviceScheduler
from drafting.engine.scheduling.host_drafts import ColocatedScheduler
from drafting.engine.scheduling.remote_drafts import SeparateScheduler
from drafting.engine.scheduling.scheduler import AsyncPacedScheduler, PacedScheduler
from drafting.engine.sourcing import Sourcing
from drafting.engine.versions import SUPPORTED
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


def _drafting_after(vllm_post_step: Any) -> Any:
    def post_step(core: Any, model_executed: bool) -> None:
        if not isinstance(core.scheduler, ColocatedScheduler):
            vllm_post_step(core, model_executed)
        elif model_executed:
            core.scheduler.draft(core.model_executor)

    return post_step


DRAFT_AFTER_STEP = Patch("vllm.v1.engine.core:EngineCore.post_step", SUPPORTED, _drafting_after)


def _exchange(core: Any, instructions: Instructions) -> Any:
    steps = core.scheduler.exchange(instructions.plan, instructions.drafters)
    return msgspec.to_builtins(steps, builtin_types=[bytes])


def create_scheduler(*, vllm_config: Any, **kwargs: Any) -> PacedScheduler:
    """Given as `scheduler_cls`: vLLM decides on async scheduling only after that is named."""
    attach(EngineCore, "paceline_exchange", _exchange)
    attach(EngineCore, "paceline_share", _share)
    overlaps = vllm_config.scheduler_config.async_scheduling
    kind: type[PacedScheduler] = AsyncPacedScheduler if overlaps else PacedScheduler
    if sourcing := Sourcing.of(vllm_config):
        kwargs["sourcing"] = sourcing
        if sourcing.on_device:
            kind = AsyncDeviceScheduler if overlaps else DeviceScheduler
        elif sourcing.is_separate:
            kind = SeparateScheduler
        else:
            DRAFT_AFTER_STEP.apply()
            kind = ColocatedScheduler
    return kind(vllm_config=vllm_config, **kwargs)
