import functools

import httpx
import pytest

from serve.bench import arms
from serve.config.file import read_config_file
from tests.servers import HANG_SECONDS, write_config
from tests.tiny import args_for


@pytest.fixture(scope="session")
def plain_url(models, tmp_path_factory):
    """vLLM's own server, without speculation."""
    path = write_config(tmp_path_factory.mktemp("plain"), args_for(models, "draft_model"))
    with arms.plain_vllm(read_config_file(path).apps[0], k=0) as url:
        yield url


@pytest.fixture(scope="session")
def plain_text(plain_url):
    @functools.cache
    def text(prompt, max_tokens):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        url = f"{plain_url}/v1/completions"
        answer = httpx.post(url, json=body, timeout=HANG_SECONDS, trust_env=False)
        return answer.raise_for_status().json()["choices"][0]["text"]

    return text
