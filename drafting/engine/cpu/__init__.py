"""How an engine is set up on this machine's CPU. Loads no vLLM."""

from drafting.engine.cpu.environment import (
    can_compile,
    cpu_environment,
    cpuinfo,
    has_bf16,
    instructions,
    usable_cores,
)

__all__ = ["can_compile", "cpu_environment", "cpuinfo", "has_bf16", "instructions", "usable_cores"]
