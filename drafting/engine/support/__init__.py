"""What vLLM supports and calls things, for callers that must not load it."""
