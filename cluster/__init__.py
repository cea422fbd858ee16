"""Where things run: accelerators, placement and the embedded Ray."""
