import itertools
import re

import pytest

from tests.servers import eventually

BODY = {"messages": [{"role": "user", "content": "private-words"}], "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_one_trace_under_its_caller(server, collector, traced, stream):
    trace_id, headers = traced
    server.pin(3)
    eventually(lambda: server.complete("a", 9) and server.metric("paceline_k") == 3)
    body = BODY | {"max_tokens": 21, "ignore_eos": True, "stream": stream}
    server.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
    spans = eventually(lambda: collector.trace(trace_id))

    root, chat = spans.pop("POST /v1/chat/completions"), spans.pop("chat tiny")
    assert (root.parent, chat.parent) == ("00f067aa0ba902b7", root.id)
    assert {name: span.parent for name, span in spans.items()} == dict.fromkeys(
        ("queue", "prefill", "decode"), chat.id
    )
    times = [time for span in spans.values() for time in (span.start, span.end)]
    assert [root.start, *times, root.end] == sorted([root.start, *times, root.end])
    assert root.facts["http.response.status_code"] == 200
    assert root.facts["url.path"] == "/v1/chat/completions"
    assert not {"error.type", "paceline.tenant"} & {*root.facts, *chat.facts}
    expected = {
        "service.name": "paceline",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "tiny",
        "gen_ai.usage.output_tokens": 21,
        "gen_ai.response.finish_reasons": ["length"],
        "paceline.method": "draft_model",
        "paceline.k": 3,
        "paceline.drafted_tokens": 15,
        "paceline.accepted_tokens": 15,
    }
    assert {key: chat.facts[key] for key in expected} == expected
    by_source = [n for key, n in chat.facts.items() if re.match(r"paceline\.\w+\.drafted_", key)]
    assert sum(by_source) == 15
    assert not any(b"private-words" in batch for batch in collector.raw)
    eventually(lambda: f"trace_id={trace_id}" in server.ray_logs())


def test_a_refused_request_is_traced(server, collector, traced):
    trace_id, headers = traced
    response = server.http.post("/v1/completions", json={"prompt": "a " * 3000}, headers=headers)
    assert response.status_code == 400
    (root,) = eventually(lambda: collector.trace(trace_id)).values()
    assert root.facts["error.type"] == "400"


def test_a_cancelled_request_is_traced(server, collector, traced):
    trace_id, headers = traced
    server.pin(0)
    with server.open_request(headers, n=4):
        eventually(lambda: server.metric("vllm:num_requests_running") == 4)
    spans = eventually(lambda: collector.trace(trace_id))
    assert spans["POST /v1/completions"].facts["error.type"] == "cancelled"
    assert spans["text_completion tiny"].facts["gen_ai.response.finish_reasons"] == ["cancelled"]
    assert spans["text_completion tiny"].facts["error.type"] == "cancelled"
    assert not spans["text_completion tiny"].failed


def test_the_tuners_decisions_are_spans_and_unsampled_requests_are_not(server, collector):
    server.pin(None)

    # A drafter does not see the bias, so no one K suits both kinds of text, on any machine.
    unguessable = {"temperature": 2, "logit_bias": dict.fromkeys(range(100, 140), 100)}
    kinds = itertools.cycle([{}, {}, unguessable, unguessable])

    def decided():
        server.complete("a", 300, **next(kinds))
        return [span for span in collector.spans if span.name == "tuner decision"]

    assert "tok" in eventually(decided)[0].facts["paceline.reason"]
    assert all(span.parent for span in collector.spans if span.name != "tuner decision")
