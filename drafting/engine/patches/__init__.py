"""Fixes for vLLM's faults, a file each, and the one way to apply them."""
