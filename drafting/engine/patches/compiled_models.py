"""On a CPU, vLLM saves the compiled model, and then compiles again at every start: after loading it
calls `finalize_loading`, which only the GPU backend's functions have or need."""

from typing import Any

from drafting.engine.patches.apply import Patch


def _finalized(load: Any) -> Any:
    def load_finalized(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        function = loaded._artifacts.compiled_fn
        if not hasattr(function, "finalize_loading"):
            function.finalize_loading = lambda _config: None
        return loaded

    return load_finalized


REUSE_COMPILED = Patch("torch.compiler:load_compiled_function", ("0.32.0", "0.35.0"), _finalized)
