"""vLLM's GPU worker, made to capture and use the graphs that Paceline plans."""

from typing import Any

from drafting.engine.patches.graph_plan import FUSED_PASSES, GRAPH_PLAN
from drafting.engine.workers.base import OutsideDraftWorker
from drafting.engine.workers.rocm import RocmWorker


class GpuWorker(OutsideDraftWorker, RocmWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        GRAPH_PLAN.apply()
        FUSED_PASSES.apply()
        super().load_model(*args, **kwargs)
