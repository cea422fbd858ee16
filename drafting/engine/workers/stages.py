"""vLLM's Ray executor, on a placement group that has one bundle for each pipeline stage.

vLLM wants a bundle for each GPU, and Ray may then scatter a tensor-parallel group over nodes.
"""

from typing import Any
from unittest.mock import patch

from vllm.v1.executor import ray_executor_v2
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2
from vllm.v1.executor.ray_utils import get_bundles_sorted_by_node


def worker_bundles(group: Any) -> list[tuple[int, str, str]]:
    """For each rank in order, its bundle, node and address."""
    stages = get_bundles_sorted_by_node(group)
    return [stage for stage in stages for _ in range(int(group.bundle_specs[stage[0]]["GPU"]))]


def _join_cluster(parallel_config: Any, **_: Any) -> None:
    ray = ray_executor_v2.ray
    if not ray.is_initialized():  # vLLM has put the replica's cluster in RAY_ADDRESS
        ray.init(address="auto", runtime_env=parallel_config.ray_runtime_env)


class StagedExecutor(RayExecutorV2):
    def _init_executor(self) -> None:
        with patch.multiple(
            ray_executor_v2,
            initialize_ray_cluster=_join_cluster,
            get_bundles_sorted_by_node=worker_bundles,
        ):
            super()._init_executor()
