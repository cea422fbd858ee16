"""The Autotuner's logic: the replicas of one release, and what they tell each other."""

from drafting.fleet.fleet import STEPS_A_PLAN, Fleet
from drafting.fleet.messages import Pin, Replica, Report, Settings

__all__ = ["STEPS_A_PLAN", "Fleet", "Pin", "Replica", "Report", "Settings"]
