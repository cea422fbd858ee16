"""Faster ways to run a model on a CPU."""
