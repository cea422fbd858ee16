"""One server through Ray Serve."""

import json
import uuid

import pytest

from drafting.engine.versions import NEWEST
from tests.engine.interpreter import interpreted_path
from tests.servers import eventually, serving
from tests.tiny import args_for

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def server(models, collector, tmp_path_factory):
    args = args_for(models, "eagle3", max_model_len=128, max_num_seqs=8)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc,
        "OTEL_TRACES_SAMPLER": "always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    replicas = {"env_vars": {"PYTHONPATH": interpreted_path()}}
    with serving(tmp_path_factory.mktemp("newest"), args, env=env, runtime_env=replicas) as server:
        yield server


def pin(server, k):
    server.pin(k)
    eventually(lambda: server.complete("a", 3) and server.metric("paceline_k") == k)


def test_it_runs_the_newest_vllm(server):
    assert server.http.get("/version").json()["version"] == NEWEST


@pytest.mark.parametrize(
    "body",
    [
        {"ignore_eos": True},
        {"ignore_eos": True, "logit_bias": {str(token): -100 for token in range(0, 500, 3)}},
        {"ignore_eos": True, "temperature": 1, "min_p": 1},  # which leaves one token
        {"structured_outputs": {"regex": "[a-m]{40}"}},
    ],
    ids=["plain", "logit_bias", "min_p", "grammar"],
)
def test_speculation_changes_no_text(server, body):
    def answer(k):
        pin(server, k)
        before = server.metric("vllm:spec_decode_num_verified_tokens_total")
        text = server.complete("abab", 12, extra_body=body).choices[0].text
        if k:
            eventually(lambda: server.metric("vllm:spec_decode_num_verified_tokens_total") > before)
        return text

    assert answer(3) == answer(0) != ""


def test_a_traced_request_has_vllms_own_counts_under_a_grammar(server, collector):
    def counts():
        names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("verified", "accepted"))
        return [server.metric(name) for name in names]

    pin(server, 3)
    eventually(lambda: not server.metric("vllm:num_requests_running"))
    before, trace_id = counts(), uuid.uuid4().hex
    body = {"prompt": "abab", "temperature": 0, "max_tokens": 16}
    answer = server.http.post(
        "/v1/completions",
        json=body | {"structured_outputs": {"regex": "[a-s]{60}"}},
        headers={"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"},
    )
    assert answer.status_code == 200, json.dumps(answer.json())
    spans = eventually(lambda: collector.trace(trace_id))
    assert spans.keys() >= {"POST /v1/completions", "queue", "prefill", "decode"}
    facts = spans["text_completion tiny"].facts
    assert (facts["paceline.k"], facts["gen_ai.usage.output_tokens"]) == (3, 16)
    ours = [facts["paceline.drafted_tokens"], facts["paceline.accepted_tokens"]]
    assert ours[0] > ours[1] > 0
    eventually(lambda: [now - then for now, then in zip(counts(), before, strict=True)] == ours)


def test_a_mounted_control_route_is_closed(server):
    for path in ("/scale_elastic_ep", "/is_scaling_elastic_ep"):
        assert path in server.http.get("/openapi.json").json()["paths"]
        assert server.http.post(path, json={}).status_code == 404
