"""Speculation: its methods, its checks and its tuner. Loads neither vLLM, torch nor Ray."""

from drafting.plan import Plan
from drafting.step import Step
from drafting.tuner.tuner import Tuner

__all__ = ["Plan", "Step", "Tuner"]
