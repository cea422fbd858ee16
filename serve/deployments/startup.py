"""What every replica does as it starts."""

import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cluster.live.local import keep_replica_on_loopback
from cluster.ray_internals import KEEP_LOG_HANDLERS, KEEP_LOGGERS
from drafting.engine.versions import installed_vllm, version_faults
from drafting.errors import START_FAILED, raise_errors


@contextmanager
def starting() -> Iterator[None]:
    """Only builtin exceptions may leave a replica, or the controller imports vLLM to read them."""
    try:
        keep_replica_on_loopback()
        KEEP_LOG_HANDLERS.apply()
        KEEP_LOGGERS.apply()
        raise_errors(version_faults(installed_vllm()))
        yield
    except Exception as error:
        print(message := f"{START_FAILED}{error}", flush=True)
        raise RuntimeError(message) from None


@contextmanager
def one_start_at_a_time(gpus: Sequence[str]) -> Iterator[None]:
    """On each of these GPUs. vLLM sizes its KV cache by how far the GPU's free memory fell during
    its start, so it would take a neighbour's new cache for its own weights and find no room."""
    with ExitStack() as stack:
        for gpu in sorted(gpus):
            path = Path(tempfile.gettempdir(), f"paceline-{os.getuid()}-gpu-{gpu}.lock")
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield
