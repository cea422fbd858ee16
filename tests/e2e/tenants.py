"""A tenant's side of a running server."""

import contextlib
import json
import socket

from tests.servers import HANG_SECONDS, eventually


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def status_of(server, key):
    return server.http.get("/v1/models", headers=bearer(key)).status_code


def post(server, key, path="/v1/completions", headers=None, **body):
    return server.http.post(path, json=body, headers=bearer(key) | (headers or {}))


def counted(server, name, tenant, **labels):
    wanted = {"tenant": tenant, **labels}.items()
    found = (s for s in server.samples() if s.name == f"paceline_tenant_{name}")
    return sum(sample.value for sample in found if wanted <= sample.labels.items())


def cache_hits(server, key, path, **body):
    """By vLLM's own count."""
    before = server.metric("vllm:prefix_cache_hits_total")
    response = post(server, key, path, **body)
    assert response.status_code == 200, response.text
    return server.metric("vllm:prefix_cache_hits_total") - before


def history_drafts(server, collector, trace, key, **body):
    """For a text that its seed alone predicts, so that no other source has it."""
    trace_id, headers = trace
    sampling = {"max_tokens": 60, "temperature": 2, "seed": 7, "ignore_eos": True}
    sampling["logit_bias"] = dict.fromkeys(range(100, 140), 100)  # which a drafter does not see
    post(server, key, headers=headers, prompt="A secret:", **sampling, **body).raise_for_status()
    facts = eventually(lambda: collector.trace(trace_id))["text_completion tiny"].facts
    return facts.get("paceline.history.drafted_tokens", 0)


@contextlib.contextmanager
def held_request(server, key, finished=True, **body):
    """A long stream on a socket, or its first byte alone, until the block ends."""
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True, **body}
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), HANG_SECONDS) as client:
        client.sendall((head + (data if finished else data[0])).encode())
        yield client
