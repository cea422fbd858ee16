import os
from pathlib import Path

import numpy as np

from drafting.engine.versions import release
from tests.engine.device import GPU


def interpreted_path():
    """A PYTHONPATH under which every new process calls `interpret_triton`."""
    here = Path(__file__).parent
    given = filter(None, [os.environ.get("PYTHONPATH")])
    return os.pathsep.join([str(here / "interpreted"), *given, str(here.parents[1])])


def interpret_triton():
    """Let the V2 runner, which GPUs use, run its Triton kernels on the CPU."""
    if GPU:
        return
    os.environ["TRITON_INTERPRET"] = "1"
    if release().has_v1_runner:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    import triton.backends
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    class AbsentDriver:
        is_active = staticmethod(lambda: False)

    # vLLM uses Triton on a CPU only if a backend has this name.
    triton.backends.backends["cpu"] = triton.backends.Backend(compiler=None, driver=AbsentDriver)

    # The interpreter forgets that a scalar comparison is boolean when it broadcasts one.
    splat = InterpreterBuilder.create_splat

    def typed_splat(builder, shape, scalar):
        is_bool = scalar.data.dtype == np.bool_
        return splat(builder, shape, TensorHandle(scalar.data, tl.int1) if is_bool else scalar)

    InterpreterBuilder.create_splat = typed_splat
    patch_once_a_launch()


def patch_once_a_launch():
    """The interpreter patches Triton's language anew whenever one kernel function calls another,
    which takes over half of its time. A module's patches hold until the launch ends."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_and_forget(executor, /, *args, **kwargs):
        try:
            return launch(executor, *args, **kwargs)
        finally:
            scopes.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_and_forget
