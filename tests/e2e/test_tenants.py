"""Tenants with no API key beside them, a shared history and a small cache, under `serve run`."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.production.conftest import new_trace
from tests.e2e.tenants import bearer, cache_hits, history_drafts, post, status_of
from tests.servers import serving
from tests.tiny import HIDDEN, args_for

pytestmark = pytest.mark.extended

ACME, GLOBEX, VLLM_KEY = (f"tenant-secret-{n:04}" for n in range(3))


@pytest.fixture(scope="module")
def server(models, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "keys.yaml").write_text(f"acme: {ACME}\nglobex: {GLOBEX}\n")
    cache = {"block_size": 128, "num_gpu_blocks_override": 12, "max_model_len": 1024}
    args = args_for(models, "lookup", enable_prompt_embeds=True, enable_scale_out=True, **cache)
    args["drafter"]["lookup"] = {"history": "shared"}
    args["autotune"] = {"enabled": False}
    env = {
        "PACELINE_KEYS_FILE": "keys.yaml",
        "VLLM_API_KEY": VLLM_KEY,
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc,
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with serving(folder, args, "serve", env) as server:
        server.http.headers.update(bearer(VLLM_KEY))
        yield server


def test_every_route_needs_a_key_and_nobody_pins(server):
    assert [status_of(server, key) for key in (ACME, VLLM_KEY, "other")] == [200, 200, 401]
    assert server.http.get("/metrics", headers=bearer("other")).status_code == 401
    for key in (ACME, VLLM_KEY):
        pin = server.http.put("/speculation", json={"pinned": 1}, headers=bearer(key))
        assert pin.status_code == 403


def test_a_shared_history_is_not_shared_with_tenants(server, collector):
    senders = VLLM_KEY, ACME, GLOBEX
    drafts = [history_drafts(server, collector, new_trace(), key) for key in 2 * senders]
    assert drafts[:3] == [0, 0, 0]
    assert min(drafts[3:]) > 20


def embeddings():
    import torch

    torch.save(torch.randn(400, HIDDEN), file := io.BytesIO())
    body = {"prompt_embeds": base64.b64encode(file.getvalue()).decode(), "max_tokens": 1}
    return "/v1/completions", body


def token_ids():
    body = {"token_ids": [5, 6, 7, 8] * 100, "sampling_params": {"max_tokens": 1}}
    return "/inference/v1/generate", body


@pytest.mark.parametrize("prompt", [embeddings, token_ids])
def test_a_prompt_without_text_is_cached_only_for_its_tenant(server, prompt):
    path, body = prompt()
    hits = [cache_hits(server, key, path, **body) for key in (ACME, GLOBEX, ACME)]
    assert [count > 0 for count in hits] == [False, False, True]


def test_preemption_by_turns_changes_no_answer(server):
    def answer(number):
        body = {"prompt": f"Story {number}:", "max_tokens": 500, "ignore_eos": True}
        response = post(server, GLOBEX if number % 3 else ACME, **body, temperature=0)
        return response.raise_for_status().json()["choices"][0]["text"]

    alone = [answer(number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == alone
    assert server.metric("vllm:num_preemptions_total") > 0
