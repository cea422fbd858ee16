"""A config that leaves everything to Paceline, on a CPU with BF16 switched off."""

import json
import shutil

import httpx
import pytest
from safetensors.torch import load_file, save_file

from serve.bench import arms
from serve.config.file import read_config_file
from tests.servers import HANG_SECONDS, eventually, paceline, serving, write_config

PROMPTS = ["Hi", "One, two, three, " * 9]


@pytest.fixture
def args(models, tmp_path):
    """The checkpoints are in bfloat16, as published ones are."""
    for name in ("target", "small"):
        folder = shutil.copytree(models / name, tmp_path / name)
        weights, config = folder / "model.safetensors", folder / "config.json"
        save_file({key: value.bfloat16() for key, value in load_file(weights).items()}, weights)
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    options = {"served_model_name": "tiny", "kv_cache_memory_bytes": 256 << 20}
    return {
        "target": {"model": str(tmp_path / "target"), "accelerator": "cpu", "engine_args": options},
        "drafter": {"method": "draft_model", "model": str(tmp_path / "small")},
    }


def test_it_picks_float32_compiles_nothing_and_gives_plain_vllms_text(args, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "compiled")}
    body = {"prompt": PROMPTS, "max_tokens": 40, "temperature": 0, "ignore_eos": True}

    def texts(url):
        answer = httpx.post(
            f"{url}/v1/completions", json=body, timeout=HANG_SECONDS, trust_env=False
        )
        return [choice["text"] for choice in answer.raise_for_status().json()["choices"]]

    with serving(tmp_path, args, env=env, wait=False) as server:
        app = read_config_file(write_config(tmp_path / "small", args)).apps[0]
        with arms.plain_vllm(app, k=0) as url:
            expected = texts(url)
        server.wait_until_ready()
        eventually(lambda: "runs in float32, because this CPU has no BF16" in server.log)
        for k in (0, 7, None):
            server.pin(k)
            assert texts(server.url) == expected
        done = paceline("verify", server.url, "--max-tokens", 20, "--min-acceptance", 0.4)
        assert done.returncode == 0, done.stderr
        assert "20 layers keep their weights in 16 bits" in server.ray_logs()  # 4 in each of 5
    assert not list((tmp_path / "compiled").rglob("*.so"))
