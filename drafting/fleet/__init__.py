"""The Autotuner's logic: the replicas of one release, and what they tell each other."""

from drafting.fleet.fleet import Fleet
from drafting.fleet.messages import Pin, Replica, Report, Settings
from drafting.fleet.tuners import STEPS_A_PLAN

__all__ = ["STEPS_A_PLAN", "Fleet", "Pin", "Replica", "Report", "Settings"]
