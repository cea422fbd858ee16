import functools

import httpx
import pytest

from serve.bench import arms
from serve.config_file import read_config_file
from tests.servers import write_config
from tests.tiny import args_for


@pytest.fixture(scope="session")
def plain_text(models, tmp_path_factory):
    """Greedy text from vLLM's own server, without speculation."""
    path = write_config(tmp_path_factory.mktemp("plain"), args_for(models, "draft_model"))
    with arms.plain_vllm(read_config_file(path).apps[0], k=0) as url:

        @functools.cache
        def text(prompt, max_tokens):
            body = {
                "prompt": prompt,
                "max_tokens": max_tokens,
                "temperature": 0,
                "ignore_eos": True,
            }
            response = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
            return response.json()["choices"][0]["text"]

        yield text
