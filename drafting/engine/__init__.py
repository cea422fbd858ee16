"""All that touches vLLM. Importing this package alone loads neither vLLM nor torch."""
