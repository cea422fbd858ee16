"""Shortens a start on a CPU, where vLLM is loaded three times in a row: in the replica, in a
process that only inspects the model's class, and in the engine's process. Loads no vLLM by itself.
"""

import gc
import multiprocessing
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED


class _EngineProcess(ForkServerProcess):
    """vLLM sets variables for its engine after the fork server has started."""

    def start(self) -> None:
        self._environ = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.update(self._environ)
        super().run()


class _Context(ForkServerContext):
    Process = _EngineProcess


FORK_SERVER = Patch("vllm.v1.engine.utils:get_mp_context", SUPPORTED, lambda _: _Context)
# vLLM does it in another process, so as to leave the GPU untouched.
INSPECT_MODELS_HERE = Patch(
    "vllm.model_executor.models.registry:_run_in_subprocess", SUPPORTED, lambda _: operator.call
)


@contextmanager
def loading_vllm(engine_too: bool) -> Iterator[None]:
    """Import vLLM in this block. With `engine_too`, the engine's process does so meanwhile.

    That process cannot then be given libraries to preload, nor settings for the compiler.
    """
    if engine_too:
        # Not the worker, which vLLM imports only once it has swapped in the CPU's kernels.
        modules = ["drafting.engine.cpu.process_title", "drafting.engine.scheduling.factory"]
        multiprocessing.set_forkserver_preload(modules)
        forkserver.ensure_running()
    gc.disable()  # it would search a growing heap again and again, for a quarter of the time
    try:
        yield
    finally:
        gc.enable()

    INSPECT_MODELS_HERE.apply()
    if engine_too:
        FORK_SERVER.apply()
