"""Which graphs a GPU captures. Loads no vLLM: `patches/graph_plan.py` hands the plan to it."""
