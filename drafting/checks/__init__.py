"""Checks that catch a bad target or drafter before it costs GPU time."""

from drafting.checks.models import Hardware, model_faults, setting_faults
from drafting.engine.support.backends import ROCM_ATTENTION_BACKENDS

__all__ = ["ROCM_ATTENTION_BACKENDS", "Hardware", "model_faults", "setting_faults"]
