"""An accepted block that crosses a request's end, at each offset, against plain vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.servers import HANG_SECONDS, eventually

K = 4
OFFSETS = range(1, K + 4)  # the first token comes alone, and then K + 1 a step
BASE = {"prompt": "Tell me a story.", "temperature": 0, "logprobs": 1, "max_tokens": 40}


def outcome(http, body):
    """Each choice's text, finish reason and tokens; all their logprobs; and the usage."""
    response = http.post("/v1/completions", json=body).raise_for_status()
    if body["stream"]:
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line[6:7] == "{"]
    else:
        chunks = [response.json()]
    choices, logprobs = [], []
    for index in range(body["n"]):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        scored = [part["logprobs"] for part in parts if part["logprobs"]]
        tokens = [token for part in scored for token in part["tokens"]]
        logprobs += (logprob for part in scored for logprob in part["token_logprobs"])
        choices.append(("".join(p["text"] for p in parts), parts[-1]["finish_reason"], tokens))
    return choices, chunks[-1]["usage"], logprobs


def endings(kind, tokens, ids):
    for offset in OFFSETS:
        if kind == "max_tokens":
            yield {"max_tokens": offset}
        elif kind == "min_tokens":  # the stop token is forbidden just then, or just allowed
            yield from (
                {"min_tokens": least, "stop_token_ids": [ids[offset]]}
                for least in (offset, offset + 1)
            )
        elif kind == "stop":  # across two tokens
            yield {"stop": [tokens[offset - 1][-1] + tokens[offset][0]]}
        else:
            text = "".join(tokens[:offset])
            yield {"structured_outputs": {"json": {"type": "string", "maxLength": len(text)}}}


@pytest.mark.parametrize("kind", ["max_tokens", "min_tokens", "stop", "schema"])
def test_the_end_is_that_without_speculation(server, plain_url, kind):
    server.pin(K)
    before = server.status()["accepted_tokens"]
    with httpx.Client(base_url=plain_url, timeout=HANG_SECONDS, trust_env=False) as plain:
        whole = plain.post("/v1/completions", json=BASE | {"return_token_ids": True}).json()
        choice = whole["choices"][0]
        # With top_k=1 any temperature is greedy, and vLLM refuses n=2 at temperature 0.
        choices = [{"n": 1}, {"n": 2, "temperature": 1, "top_k": 1}]
        forms = [{"stream": False}, {"stream": True, "stream_options": {"include_usage": True}}]
        bodies = [
            BASE | ending | count | form
            for ending in endings(kind, choice["logprobs"]["tokens"], choice["token_ids"])
            for count in choices
            for form in forms
        ]
        with ThreadPoolExecutor(2) as pool:
            expected = list(pool.map(lambda body: outcome(plain, body), bodies))
            found = list(pool.map(lambda body: outcome(server.http, body), bodies))
    for body, ours, theirs in zip(bodies, found, expected, strict=True):
        assert ours[:2] == theirs[:2], body
        assert ours[2] == pytest.approx(theirs[2], abs=1e-3), body
    eventually(lambda: server.status()["accepted_tokens"] > before)
