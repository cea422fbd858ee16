"""Where Paceline enters vLLM's engine process."""

from typing import Any

from vllm.v1.engine.core import EngineCore

from drafting.engine.options import OUTSIDE_DRAFTS
from drafting.engine.scheduling.remote_drafts import SeparateScheduler
from drafting.engine.scheduling.scheduler import AsyncPacedScheduler, PacedScheduler
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint


def _exchange(core: Any, plan: list[Any] | None, drafters: list[list[Any]]) -> Any:
    endpoints = [Endpoint(*fields) for fields in drafters]
    return core.scheduler.exchange(Plan.from_wire(plan) if plan else None, endpoints)


def create_scheduler(*, vllm_config: Any, **kwargs: Any) -> PacedScheduler:
    """Given as `scheduler_cls`: vLLM decides on async scheduling only after that is named."""
    EngineCore.paceline_exchange = _exchange
    if OUTSIDE_DRAFTS in vllm_config.additional_config:
        return SeparateScheduler(vllm_config=vllm_config, **kwargs)
    if vllm_config.scheduler_config.async_scheduling:
        return AsyncPacedScheduler(vllm_config=vllm_config, **kwargs)
    return PacedScheduler(vllm_config=vllm_config, **kwargs)
