"""What every replica does as it starts."""

from collections.abc import Iterator
from contextlib import contextmanager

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
