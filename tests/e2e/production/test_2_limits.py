import contextlib
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest

from tests.e2e.production.conftest import ADMIN_KEY, BODY_SECONDS, KEY, QUEUED, RUNNING
from tests.servers import HANG_SECONDS, eventually


def test_every_route_but_health_needs_the_key(server, collector):
    routes = server.http.get("/openapi.json").json()["paths"]
    assert {"/v1/completions", "/tokenize", "/metrics", "/speculation"} <= routes.keys()
    with httpx.Client(base_url=server.url, timeout=HANG_SECONDS, trust_env=False) as stranger:
        for path, methods in routes.items():
            for method in methods:
                status = stranger.request(method, path, headers={"Authorization": "Bearer x"})
                assert status.status_code == (200 if path == "/health" else 401), path
        assert stranger.get("/v1/models").json()["error"]["type"] == "authentication_error"
    assert server.http.put("/speculation", json={"pinned": 1}).status_code == 403
    everything = server.ray_logs() + server.log + repr(collector.raw)
    assert KEY not in everything
    assert ADMIN_KEY not in everything


@pytest.mark.parametrize(
    "path",
    [
        "/scale_elastic_ep",
        "/pause",
        "/abort_requests",
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
    ],
)
def test_engine_control_is_mounted_and_closed(server, path):
    assert "post" in server.http.get("/openapi.json").json()["paths"][path]
    response = server.http.post(path, json={})
    assert response.status_code == 404
    assert "no such route" in response.json()["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_read(server):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    address = "127.0.0.1", server.http.base_url.port
    starts = {
        "Content-Length: 1000000000": b"x" * 100_000,
        "Transfer-Encoding: chunked": b"110000\r\n" + b"x" * 0x110000 + b"\r\n",
    }
    for header, start in starts.items():
        with socket.create_connection(address, HANG_SECONDS) as client:
            client.sendall(f"{head}{header}\r\n\r\n".encode() + start)
            assert client.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("count", [RUNNING + QUEUED, 48])
def test_unfinished_bodies_take_no_slot_and_get_408(server, count):
    """Beyond the limit of requests, they have less time."""
    start = f"HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ADMIN_KEY}\r\n"
    start += "Content-Length: 99\r\n\r\n{"
    address = "127.0.0.1", server.http.base_url.port

    def answered():
        """Nothing, if the machine was too slow to look at them before their time was up."""
        began = time.monotonic()
        with contextlib.ExitStack() as stack:
            clients = [
                stack.enter_context(socket.create_connection(address, HANG_SECONDS))
                for _ in range(count + 1)
            ]
            for client in clients[1:]:
                client.sendall(f"POST /v1/completions {start}".encode())
            if count == RUNNING + QUEUED:
                assert server.complete("a", 2).usage.completion_tokens == 2
                assert server.metric("paceline_requests_in_flight") == 0
                early = select.select(clients, [], [], 0)[0]
                if time.monotonic() - began >= BODY_SECONDS:
                    return None
                assert not early
            clients[0].sendall(f"PUT /speculation {start}".encode())
            return [client.recv(12) for client in clients]

    answers = eventually(answered)
    assert answers.count(b"HTTP/1.1 408") > RUNNING + QUEUED
    assert set(answers) <= {b"HTTP/1.1 408", b"HTTP/1.1 429"}
    assert server.complete("a", 2).usage.completion_tokens == 2


@pytest.mark.parametrize("body", [b"{", b"\xff\xfe{", b"[]", b'{"prompt": "%s"}' % (b"a " * 3000)])
def test_a_malformed_or_overlong_request_gets_400(server, body):
    headers = {"Content-Type": "application/json"}
    response = server.http.post("/v1/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert response.json()["error"]["message"]


def test_overload_is_refused_and_fails_no_probe(server, plain_text):
    (before,) = server.replicas()
    body = {"prompt": "Hi", "max_tokens": 300, "temperature": 0, "ignore_eos": True}
    with ThreadPoolExecutor(80) as pool:
        burst = [
            pool.submit(server.http.post, "/v1/completions", json=body)
            for _ in range(10 * (RUNNING + QUEUED))
        ]
        assert any(future.result().status_code == 429 for future in as_completed(burst))
        for probe in ("/health", "/-/healthz"):
            assert server.http.get(probe).status_code == 200
    refused = [r for future in burst if (r := future.result()).status_code != 200]
    served = [r for future in burst if (r := future.result()).status_code == 200]
    assert {r.json()["choices"][0]["text"] for r in served} == {plain_text("Hi", 300)}
    assert len(served) >= RUNNING + QUEUED
    answers = {
        (r.status_code, r.headers["Retry-After"], r.json()["error"]["code"]) for r in refused
    }
    assert answers == {(429, "1", 429)}
    eventually(lambda: server.metric("paceline_requests_in_flight") == 0)
    assert [replica["id"] for replica in server.replicas()] == [before["id"]]
