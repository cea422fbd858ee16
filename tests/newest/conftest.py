"""Tests that run on the newest vLLM, which `make test-newest` puts first on the path.

With this folder among its arguments, a session fails unless it has that version.
"""

from tests.engine.interpreter import interpret_triton

interpret_triton()  # it has only the V2 runner

import vllm  # noqa: E402

from drafting.engine.versions import NEWEST, vllm_release  # noqa: E402

assert vllm.__version__ == vllm_release() == NEWEST, f"{vllm.__file__}; run `make test-newest`"
