"""vLLM makes 16 Gloo groups even for one worker, and each has a thread that wakes 100 times a
second to poll its sockets. On a CPU, those threads interrupt the model. Here they share one."""

from datetime import timedelta
from typing import Any

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED


def _sharing_a_device(gloo: Any) -> Any:
    devices: list[Any] = []

    class Group(gloo):
        def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
            if not devices:  # the first finds the network interface
                super().__init__(store, rank, size, timeout=timeout)
                devices.extend(self.options._devices)
                return
            options = gloo._Options()
            options._devices, options._timeout = devices, timeout
            super().__init__(store, rank, size, options)

    return Group


ONE_POLLING_THREAD = Patch(
    "torch.distributed.distributed_c10d:ProcessGroupGloo", SUPPORTED, _sharing_a_device
)
