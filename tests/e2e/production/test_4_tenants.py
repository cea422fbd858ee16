import contextlib
import http.client
import json
import select
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from drafting.engine.wishing import salt_for
from serve.http.errors import body_too_late
from tests.e2e.production.conftest import BODY_SECONDS, KEY, QUEUED, RUNNING, new_trace
from tests.e2e.tenants import (
    bearer,
    cache_hits,
    counted,
    held_request,
    history_drafts,
    post,
    status_of,
)
from tests.servers import eventually

ACME, GLOBEX, SMALL, ROTATED = (f"tenant-secret-{n:04}" for n in range(4))
ODD_NAME = 'Glo\\bex ",tenant="acme"} é'
TENANTS = {"acme": ACME, ODD_NAME: GLOBEX, "small": {"key": SMALL, "max_concurrent_requests": 2}}


@pytest.fixture(scope="module", autouse=True)
def tenants(server, keys_file):
    keys_file.write_text(yaml.safe_dump(TENANTS))
    eventually(lambda: status_of(server, ACME) == 200)
    yield
    keys_file.write_text("{}")
    eventually(lambda: status_of(server, ACME) == 401)


@pytest.fixture(autouse=True)
def idle(server):
    eventually(lambda: server.metric("paceline_requests_in_flight") == 0)


def long_text():
    return " ".join(uuid.uuid4().hex for _ in range(12))


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


ROUTES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/completions?beams": lambda text: {
        "prompt": text,
        "max_tokens": 1,
        "use_beam_search": True,
    },
    "/v1/chat/completions": chat,
    "/v1/chat/completions/batch": lambda text: chat(text) | {"messages": [chat(text)["messages"]]},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages": lambda text: chat(text) | {"model": "tiny"},
    "/invocations": chat,
    "/generative_scoring": lambda text: {"query": text, "items": ["a"], "label_token_ids": [5]},
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_prompt_is_cached_only_for_its_tenant(server, path):
    body = ROUTES[path](long_text())
    hits = [cache_hits(server, key, path, **body) for key in (ACME, GLOBEX, KEY, ACME)]
    assert [count > 0 for count in hits] == [False, False, False, True]


def test_a_salt_divides_a_tenants_cache_and_opens_no_other(server):
    text = long_text()

    def hits(key, salt):
        body = {"prompt": text, "max_tokens": 1, "cache_salt": salt}
        return cache_hits(server, key, "/v1/completions", **body) > 0

    assert [hits(ACME, salt) for salt in (None, "team", "team")] == [False, False, True]
    for key in (GLOBEX, KEY):
        assert not any(hits(key, salt) for salt in ("team", "acme", salt_for("acme", None)))


def test_an_answer_is_drafted_only_for_its_tenant(server, collector):
    server.pin(4)
    eventually(lambda: server.complete("a", 9) and server.metric("paceline_k") == 4)

    def only_its_tenant_drafts():
        """No copy is chosen while the drafter's record from other tests is all but perfect."""
        salt = uuid.uuid4().hex
        senders = [(ACME, salt), (GLOBEX, salt), (KEY, salt_for("acme", salt)), (ACME, salt)]
        drafts = [
            history_drafts(server, collector, new_trace(), key, cache_salt=salt)
            for key, salt in senders
        ]
        assert drafts[:3] == [0, 0, 0]
        return drafts[3] > 20

    eventually(only_its_tenant_drafts)
    assert only_its_tenant_drafts()


def test_a_tenants_tokens_are_those_of_its_usage(server):
    def totals():
        kinds = ("prompt_tokens", "completion_tokens", "cached_tokens", "requests")
        return [counted(server, f"{kind}_total", ODD_NAME) for kind in kinds]

    body, before = {"prompt": long_text(), "max_tokens": 7, "ignore_eos": True}, totals()
    usage = post(server, GLOBEX, **body, n=2).json()["usage"]
    cached = cache_hits(server, GLOBEX, "/v1/completions", **body, stream=True)
    expected = [2 * usage["prompt_tokens"], usage["completion_tokens"] + 7, cached, 2]
    assert [now - then for now, then in zip(totals(), before, strict=True)] == expected

    server.pin(0)  # so that the stream lasts
    before = counted(server, "completion_tokens_total", ODD_NAME)
    with held_request(server, GLOBEX) as client:
        eventually(lambda: b"data: " in client.recv(9999))
    assert eventually(lambda: counted(server, "completion_tokens_total", ODD_NAME) - before) < 2000


def test_a_tenant_is_named_on_its_spans(server, collector, traced):
    trace_id, headers = traced
    post(server, GLOBEX, headers=headers, prompt="a", max_tokens=1).raise_for_status()
    spans = eventually(lambda: collector.trace(trace_id))
    for name in ("POST /v1/completions", "text_completion tiny"):
        assert spans[name].facts["paceline.tenant"] == ODD_NAME


@pytest.mark.parametrize("path", ["/metrics", "/metrics/", "/metrics/more"])
def test_a_tenant_reads_no_other_tenants_metrics(server, path):
    for key, name in ((ACME, "acme"), (GLOBEX, ODD_NAME)):
        text = server.http.get(path, headers=bearer(key)).raise_for_status().text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        assert {s.labels["tenant"] for s in samples if "tenant" in s.labels} == {name}
        assert any(sample.name.startswith("vllm:") for sample in samples)


def test_a_tenant_cannot_pin(server):
    response = server.http.put("/speculation", json={"pinned": 1}, headers=bearer(ACME))
    assert response.status_code == 403


def test_a_tenant_is_held_to_its_limit(server):
    server.pin(0)
    with held_request(server, SMALL), held_request(server, SMALL):
        eventually(lambda: counted(server, "requests_in_flight", "small") == 2)
        refused = post(server, SMALL, prompt="a")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
    assert counted(server, "refused_requests_total", "small", reason="tenant_limit") == 1
    eventually(lambda: post(server, SMALL, prompt="a", max_tokens=1).status_code == 200)


def test_a_burst_leaves_a_slot_for_another_tenant(server):
    server.pin(0)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        burst = [stack.enter_context(held_request(server, ACME)) for _ in range(20)]
        statuses = [client.recv(12)[9:] for client in burst]
        assert sorted(statuses) == [b"200"] * 6 + [b"429"] * 14
        before = counted(server, "requests_total", ODD_NAME)
        other = pool.submit(post, server, GLOBEX, prompt="a", max_tokens=1)
        eventually(lambda: other.done() or counted(server, "requests_total", ODD_NAME) > before)
        stack.close()
        assert other.result().status_code == 200


def test_a_tenant_does_not_wait_behind_anothers_queue(server):
    """One request of 100 choices takes one slot, and fills vLLM's queue."""
    server.pin(0)
    before = counted(server, "completion_tokens_total", "acme")
    with held_request(server, ACME, n=100, max_tokens=100):
        eventually(lambda: server.metric("vllm:num_requests_waiting") > 50)
        post(server, GLOBEX, prompt="a", max_tokens=1).raise_for_status()
        assert counted(server, "completion_tokens_total", "acme") - before < 50 * 100


def refusal(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return json.load(response)["error"]["message"]


def test_unfinished_bodies_cost_only_their_own_tenant(server):
    with contextlib.ExitStack() as stack:
        slow = stack.enter_context(held_request(server, GLOBEX, finished=False))
        flood = [stack.enter_context(held_request(server, ACME, finished=False)) for _ in range(30)]
        assert post(server, SMALL, prompt="a", max_tokens=1).status_code == 200
        eventually(lambda: counted(server, "refused_requests_total", "acme", reason="slow_body"))
        assert len(select.select(flood, [], [], 0)[0]) >= len(flood) - RUNNING - QUEUED
        assert any("waits for too many" in refusal(client) for client in flood)
        assert refusal(slow) == body_too_late(BODY_SECONDS)


def test_a_damaged_file_keeps_the_keys_and_a_new_key_keeps_the_cache(server, keys_file, collector):
    body = {"prompt": long_text(), "max_tokens": 1}
    assert not cache_hits(server, ACME, "/v1/completions", **body)
    keys_file.write_text(f'acme: "{ROTATED}')
    eventually(lambda: server.metric("paceline_keys_file_ok") == 0)
    assert [status_of(server, key) for key in (ACME, ROTATED)] == [200, 401]

    keys_file.write_text(yaml.safe_dump(TENANTS | {"acme": ROTATED}))
    eventually(lambda: server.metric("paceline_keys_file_ok") == 1)
    assert [status_of(server, key) for key in (ACME, ROTATED)] == [401, 200]
    assert cache_hits(server, ROTATED, "/v1/completions", **body)
    logs = server.ray_logs()
    assert "The last good keys stay in force" in logs
    assert "tenant-secret" not in logs + server.log + repr(collector.raw)

    keys_file.write_text(yaml.safe_dump(TENANTS))
    eventually(lambda: status_of(server, ACME) == 200)
