"""Chooses K from measured acceptance and step cost."""

from drafting.tuner.tuner import Tuner

__all__ = ["Tuner"]
