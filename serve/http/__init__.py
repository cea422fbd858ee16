"""What stands between a client and vLLM's app."""
