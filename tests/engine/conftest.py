import os
from unittest.mock import patch

import pytest


@pytest.fixture(scope="module", autouse=True)
def _own_environment():
    """vLLM's CPU platform writes LD_PRELOAD, which later tests' servers must not inherit."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def arguments():
    from drafting.engine.arguments import Arguments

    return Arguments()


@pytest.fixture
def vllm_here(arguments, monkeypatch):
    """A check's questions get the same answers, without a process that loads vLLM for each."""
    from drafting.engine.review import answer
    from serve.config import preflight

    monkeypatch.setattr(preflight, "review", lambda asked: [answer(q, arguments) for q in asked])
