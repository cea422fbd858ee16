"""Checks that catch a bad target or drafter before it costs GPU time."""

from drafting.checks.models import ROCM_ATTENTION_BACKENDS, Hardware, model_faults, setting_faults

__all__ = ["ROCM_ATTENTION_BACKENDS", "Hardware", "model_faults", "setting_faults"]
