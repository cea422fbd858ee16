"""Measuring an endpoint, and comparing Paceline with plain vLLM."""
