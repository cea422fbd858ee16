"""What runs in vLLM's engine process: K from a plan, and a record of each step."""
