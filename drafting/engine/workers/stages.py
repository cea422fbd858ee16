"""vLLM's Ray executor, on a placement group that has one bundle for each pipeline stage.

vLLM wants a bundle for each GPU, and Ray may then scatter a tensor-parallel group over nodes.
"""

import signal
from typing import Any

from vllm.v1.executor import ray_executor_v2
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2
from vllm.v1.executor.ray_utils import get_bundles_sorted_by_node

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED


def worker_bundles(group: Any) -> list[tuple[int, str, str]]:
    """For each rank in order, its bundle, node and address."""
    stages = get_bundles_sorted_by_node(group)
    return [stage for stage in stages for _ in range(int(group.bundle_specs[stage[0]]["GPU"]))]


def _join_cluster(parallel_config: Any, **_: Any) -> None:
    ray = ray_executor_v2.ray
    if not ray.is_initialized():  # vLLM has put the replica's cluster in RAY_ADDRESS
        shut_down = signal.getsignal(signal.SIGTERM)
        ray.init(address="auto", runtime_env=parallel_config.ray_runtime_env)
        signal.signal(signal.SIGTERM, shut_down)  # Ray's handler would leave the workers running


_EXECUTOR = "vllm.v1.executor.ray_executor_v2"
JOIN_CLUSTER = Patch(f"{_EXECUTOR}:initialize_ray_cluster", SUPPORTED, lambda _: _join_cluster)
BUNDLES = Patch(f"{_EXECUTOR}:get_bundles_sorted_by_node", SUPPORTED, lambda _: worker_bundles)


class StagedExecutor(RayExecutorV2):
    def _init_executor(self) -> None:
        with JOIN_CLUSTER.applied(), BUNDLES.applied():
            super()._init_executor()
