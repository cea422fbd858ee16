"""vLLM's workers and executor, as Paceline extends them."""
