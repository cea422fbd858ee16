"""vLLM's GPU worker, made to use the graphs that it captures for each K."""

from typing import Any

from drafting.engine.patches.graph_dispatch import GRAPH_DISPATCH
from drafting.engine.workers.base import OutsideDraftWorker
from drafting.engine.workers.rocm import RocmWorker


class GpuWorker(OutsideDraftWorker, RocmWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        GRAPH_DISPATCH.apply()
        super().load_model(*args, **kwargs)
