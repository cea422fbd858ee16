import os
from unittest.mock import patch

import pytest


@pytest.fixture(scope="module", autouse=True)
def _own_environment():
    """vLLM's CPU platform writes LD_PRELOAD, which later tests' servers must not inherit."""
    with patch.dict(os.environ):
        yield
