"""Plain `serve run` with a drafter, through the `openai` client."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import openai
import pytest

from serve.bench.ports import free_port
from serve.bench.results import read_results
from serve.http.client import call, client_options
from tests.servers import (
    BIN,
    FROZEN_ENGINE_SECONDS,
    ROOT,
    eventually,
    paceline,
    polling_threads,
    serving,
)
from tests.tiny import args_for

PROMPT, TOKENS = "Tell me a story.", 1500


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    args = args_for(models, "draft_model", max_num_seqs=8)
    args["autotune"] = {"lengths": [0, 2, 4]}
    args["tracing"] = {"endpoint": f"http://127.0.0.1:{free_port()}"}  # a dead collector
    with serving(tmp_path_factory.mktemp("serve"), args, launcher="serve") as server:
        yield server


@pytest.fixture(autouse=True)
def unpinned(server):
    server.pin(None)


def rounds(server, k):
    return server.status()["by_k"].get(str(k), {}).get("rounds", 0)


def test_the_self_test_has_covered_every_k_on_offer(server):
    (replica,) = server.replicas()
    assert (replica["self_tested"], replica["self_test_skipped"]) == ([0, 2, 4], None)
    assert not any("self-test" in warning for warning in server.status()["warnings"])


def test_k_changes_in_mid_stream_and_the_text_is_that_without_speculation(server, plain_text):
    def a_stream_outlasts_the_changes():
        server.pin(1)
        text, pins, before = "", [1, 0, 3], {k: rounds(server, k) for k in (0, 1, 3)}
        for number, chunk in enumerate(server.complete(PROMPT, TOKENS, stream=True)):
            text += chunk.choices[0].text
            if pins and number % 40 == 0 and rounds(server, pins[0]) > before[pins[0]]:
                pins.pop(0)
                if pins:
                    assert server.pin(pins[0])["k"] == pins[0]
        assert text == plain_text(PROMPT, TOKENS)
        return not pins

    eventually(a_stream_outlasts_the_changes)
    status = server.status()
    assert (status["method"], status["placement"]) == ("draft_model", "colocated")
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]
    assert 1 < status["mean_accepted_length"] < 5


def test_chat_logprobs_and_json_schema(server):
    ask = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    whole = server.openai.chat.completions.create(max_tokens=20, logprobs=True, **ask)
    chunks = server.openai.chat.completions.create(max_tokens=20, stream=True, **ask)
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens == 20

    schema = {"type": "string", "enum": ["amber", "green"]}
    form = {"type": "json_schema", "json_schema": {"name": "light", "schema": schema}}
    answer = server.openai.chat.completions.create(max_tokens=50, response_format=form, **ask)
    assert json.loads(answer.choices[0].message.content) in schema["enum"]
    # With top_k=1, any temperature is greedy.
    cold = server.openai.chat.completions.create(
        max_tokens=20, extra_body={"top_k": 1}, **ask | {"temperature": 0.7}
    )
    assert cold.choices[0].message.content == whole.choices[0].message.content
    with pytest.raises(openai.BadRequestError):
        server.complete(PROMPT, 5000)


def drafted_by(server, source, action):
    """The outcome of `action`, and the tokens that one source drafted for it."""

    def count():
        server.pin(None)  # for the engine's latest steps
        found = (s for s in server.samples() if s.name == "paceline_source_drafted_tokens_total")
        return next(sample.value for sample in found if sample.labels["source"] == source)

    before = count()
    return action(), count() - before


@pytest.mark.parametrize("stream", [False, True])
def test_a_prediction_is_drafted_from_and_counted(server, stream):
    words = "amber green amber red blue"
    ask = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    ask["extra_body"] = {"structured_outputs": {"choice": [" ".join(words.upper())]}}

    def answer(content, **more):
        options = ask | {"prediction": {"type": "content", "content": content}}
        options["extra_body"] = ask["extra_body"] | more
        if stream:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        found = server.openai.chat.completions.create(**options)
        details = (list(found)[-1] if stream else found).usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    text = server.openai.chat.completions.create(**ask).choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:20], "###", text[20:])]
    counts, drafted = drafted_by(server, "prediction", lambda: answer(parts))
    assert counts == (len(text), 3)  # each of these characters is a token
    assert drafted > len(text) / 2
    assert answer("#" * 9) == (0, 9)
    assert answer(text, speculation={"max_k": 0}) == (0, 0)


def test_only_a_request_with_the_same_salt_drafts_from_an_answer(server):
    def history(**salt):
        body = {"ignore_eos": True, **salt}
        return drafted_by(server, "history", lambda: server.complete(PROMPT, 30, extra_body=body))

    drafted = [history(**salt)[1] for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {}, {})]
    assert drafted == [0, 0, 0, 0]
    assert history(cache_salt="a")[1] > 15
    status = server.status()
    for kind in ("drafted_tokens", "accepted_tokens"):
        assert sum(counts[kind] for counts in status["by_source"].values()) == status[kind]


@pytest.mark.parametrize(
    ("key", "value", "told"),
    [
        ("speculation", {"max_k": -1}, "speculation.max_k"),
        ("speculation", {"max_k": True}, "speculation.max_k"),
        ("speculation", {"maxk": 1}, "max_k"),
        ("prediction", "text", '"type": "content"'),
        ("prediction", {"type": "content", "content": "# " * 1100}, "context of 2048 tokens"),
        ("prediction", {"type": "content", "content": "#" * 10**7}, "context of 2048 tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_wish_is_refused(server, key, value, told):
    response = server.http.post("/v1/completions", json={"prompt": "a", key: value})
    assert response.status_code == 400
    assert told in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body", ['{"pinned": 5}', '{"pinned": -1}', '{"pinned": true}', '{"pinned": "2"}', "{}", "{"]
)
def test_a_bad_pin_is_refused(server, body):
    response = server.http.put("/speculation", content=body)
    assert response.status_code == 400
    assert "pinned" in response.json()["error"]["message"]
    assert server.status()["pinned"] is None


def test_a_pin_is_answered_once_the_engine_has_it(server):
    (engine,) = server.engines()
    with ThreadPoolExecutor() as pool:
        engine.suspend()
        try:
            pinning = pool.submit(server.pin, 0)
            assert not wait([pinning], 1).done
        finally:
            engine.resume()
    assert pinning.result()["pinned"] == 0
    body = {"ignore_eos": True, "speculation": {"include_usage": True}}
    assert server.complete(PROMPT, 20, extra_body=body).usage.speculation["drafted_tokens"] == 0


def test_a_commands_pin_outlasts_an_autotuner_that_is_late(server):
    (actor,) = server.named("ray::Autotuner")
    statuses = []

    async def resume(response):
        statuses.append(response.status_code)
        actor.resume()

    async def pin():
        hooks = {"response": [resume]}
        async with httpx.AsyncClient(**client_options(server.url), event_hooks=hooks) as client:
            return await call(client, "PUT", "/speculation", {"pinned": 2})

    actor.suspend()
    assert asyncio.run(pin())["pinned"] == 2
    assert statuses[0] == 503


def test_clients_that_leave_do_not_cut_a_replica_off_from_its_autotuner(server):
    url = httpx.URL(server.url)
    for n in range(200):  # at every moment of the answer
        with socket.create_connection((url.host, url.port)) as connection:
            connection.sendall(b"GET /speculation HTTP/1.1\r\nHost: here\r\n\r\n")
            time.sleep(n % 20 / 1000)
        time.sleep(0.01)
    assert server.pin(2)["pinned"] == server.status()["pinned"] == 2


def test_bench_top_and_verify(server, tmp_path):
    results, page = tmp_path / "results.json", tmp_path / "report.html"
    options = ["--concurrency", "1,4", "--requests", 4, "--max-tokens", 30, "--repeats", 2]
    done = paceline("bench", f"{server.url}/v1", *options, "--json", results, "--report", page)
    assert done.returncode == 0, done.stderr
    assert [phase.output_tokens for phase in read_results(results).arms[0].phases] == [4 * 30] * 4
    assert "2 turns" in done.stdout
    assert "Acceptance by K and position" in page.read_text()

    view = paceline("top", server.url).stdout
    assert server.replicas()[0]["id"] in view
    assert "Predicted tok/s" in view
    assert all(source in view for source in server.status()["by_source"])

    server.pin(3)
    done = paceline("verify", server.url, "--tolerance", 0.001)
    assert done.returncode == 0, done.stderr
    assert all(
        f"K={k}, {mode}" in done.stdout for k in (0, 2, 4) for mode in ("alone", "concurrent")
    )
    assert server.status()["pinned"] == 3
    told = done.stdout.partition("Lookups, alone")[2]
    for source in ("context", "history", "prediction"):
        assert any(map(int, re.findall(rf"(\d+)\s+by\s+{source}", told))), done.stdout


def test_bench_keeps_a_repeated_prompt_from_the_prefix_cache(server, tmp_path):
    prompt = "A prompt that fills several blocks of the cache. " * 12
    (tmp_path / "one.txt").write_text(prompt)
    before = server.metric("vllm:prefix_cache_hits_total")
    options = ["--concurrency", 1, "--requests", 2, "--repeats", 2, "--max-tokens", 2]
    done = paceline("bench", server.url, "--prompts", tmp_path / "one.txt", *options)
    assert "3 of endpoint's 4 requests" in done.stdout, done.stderr
    assert server.metric("vllm:prefix_cache_hits_total") == before
    server.complete(prompt, 2)
    server.complete(prompt, 2)
    eventually(lambda: server.metric("vllm:prefix_cache_hits_total") > before)


def test_bench_alternates_pins_and_restores_the_one_it_found(server, tmp_path):
    results = tmp_path / "results.json"
    options = ["--concurrency", 2, "--requests", 2, "--max-tokens", 30, "--repeats", 2]
    server.pin(2)
    before = rounds(server, 0), rounds(server, 3)
    done = paceline("bench", server.url, "--k", "0,3,AUTO", *options, "--json", results)
    assert done.returncode == 0, done.stderr
    assert server.status()["pinned"] == 2
    assert re.findall(r"(?m)^  (\S+): ", done.stderr) == [
        "auto",
        "K=3",
        "K=0",
        "K=3",
        "K=0",
        "auto",
    ]
    assert rounds(server, 0) >= before[0] + 2 * 2 * 29
    assert rounds(server, 3) >= before[1] + 2 * 2 * 7
    last = done.stdout.splitlines()[-1]
    assert re.search(r"auto is \S+x as fast as no speculation \(95% interval .* 2 pairs\)", last)
    assert read_results(results).verdict == last
    _, three, zero = read_results(results).arms
    for drafted, plain in three.pairs(zero):
        assert 3 not in plain.by_k
        assert len(drafted.ttfts_ms.each) == len(plain.times_per_token_ms.each) == 2

    refused = paceline("bench", server.url, "--k", "0,5")
    assert (refused.returncode, server.status()["pinned"]) == (1, 2)
    assert "takes 0 to 4" in refused.stderr


@pytest.mark.parametrize("ending", ["terminated", "overruled"])
def test_a_bench_that_ends_early_leaves_the_right_pin(server, ending):
    server.pin(2)
    options = ["--k", "3", "--concurrency", "1", "--requests", "1", "--repeats", "1000"]
    command = [BIN / "paceline", "bench", server.url, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        try:
            next(line for line in bench.stderr if line.startswith("Repeat 1"))
            if ending == "terminated":
                bench.terminate()
                bench.send_signal(signal.SIGHUP)
            else:  # one that comes just before the benchmark's own is lost
                eventually(lambda: bench.poll() is not None or not server.pin(1), every=1.3)
            told = bench.stderr.read()
        finally:
            bench.kill()
    assert "Traceback" not in told
    assert ("someone else set the pin to 1" in told) == (ending == "overruled")
    assert server.status()["pinned"] == {"terminated": 2, "overruled": 1}[ending]


def test_bench_replays_a_log_of_every_api_and_a_trace(server, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "model": "gone", "temperature": 0.5}
    records = [
        {"session_id": "a", **chat, "max_tokens": 5},
        {"session_id": "a", "body": chat | {"max_completion_tokens": 6, "n": 2}},
        {"url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 7}},
        {"url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 20}},
        {"url": "/v1/messages", "body": chat | {"max_tokens": 9}},
        {"input_length": 300, "output_length": 11},
        {"input_length": 5000, "output_length": 1},
    ]
    lines = (json.dumps({"timestamp": 60 * n} | record) for n, record in enumerate(records))
    (log := tmp_path / "log.jsonl").write_text("\n".join(lines))
    results = tmp_path / "results.json"
    options = ["--speed", 200, "--repeats", 1, "--json", results]
    done = paceline("bench", server.url, "--prompts", log, *options)
    assert done.returncode == 0, done.stderr
    (phase,) = read_results(results).arms[0].phases
    assert phase.output_tokens == 5 + 2 * 6 + 7 + 20 + 9 + 11
    assert len(phase.times_per_token_ms.each) == 6
    assert phase.seconds >= 360 / 200
    assert re.search(r"refused 1 requests with 400.*line 7.*2048", done.stdout)
    assert "Requests for gone, which is not served, went to tiny" in done.stdout


@pytest.mark.parametrize("kind", ["streaming", "waiting", "queued"])
def test_twenty_clients_that_leave_stop_their_generations(server, kind):
    server.leave_twenty_times(kind, max_num_seqs=8)


BREAK_THE_FLEET = """
import sys, ray
from cluster.ray_internals import AUTOTUNER, serve_actor, serve_actors
ray.init(sys.argv[1], log_to_driver=False)
(name,) = (name for name in serve_actors("") if AUTOTUNER in name)

def break_only(autotuner, method):
    fleet = vars(autotuner._fleet)
    fleet.pop(vars(autotuner).get("broken"), None)
    fleet[method], autotuner.broken = lambda *_: {}["no such key"], method

for line in sys.stdin:
    ray.get(serve_actor(name).__ray_call__.remote(break_only, line.strip()))
    print("broken", flush=True)
"""


@contextlib.contextmanager
def breaking_the_fleet(server):
    """Gives a function that makes one method of the running `Fleet` raise, and no other."""
    words = server.named("raylet/raylet")[0].cmdline()
    (address,) = (word.partition("=")[2] for word in words if word.startswith("--gcs-address="))
    with subprocess.Popen(
        [sys.executable, "-c", BREAK_THE_FLEET, address],
        cwd=ROOT,
        env=os.environ | {"RAY_AUTH_MODE": "token"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as driver:

        def break_only(method):
            print(method, file=driver.stdin, flush=True)
            assert "broken\n" in driver.stdout

        try:
            yield break_only
        finally:
            break_only("nothing")


def test_a_failure_inside_the_autotuner_is_told_as_such_and_costs_no_token(server, plain_text):
    def refused():  # on a busy machine, a call may first time out
        response = server.http.put("/speculation", json={"pinned": None})
        return response.status_code == 500 and response

    cause = "KeyError: 'no such key'"
    with breaking_the_fleet(server) as break_only:
        for method in ("status", "report", "pin"):
            break_only(method)
            response = eventually(refused)
            assert cause in response.text
            assert server.complete(PROMPT, 100).choices[0].text == plain_text(PROMPT, 100)
            status = server.status()
            assert status["autotuner"] == "failing"
            assert any(cause in warning for warning in status["warnings"])
    logs = server.ray_logs()
    assert logs.count(f"Paceline warning: The Autotuner failed with {cause}") == 1
    assert "in <lambda>" in logs.partition("Paceline warning: The Autotuner failed")[2][:2000]


def test_killing_the_autotuner_loses_nothing(server, plain_text):
    def has_more_steps_than_one_answer():
        server.complete(PROMPT, 600)
        return server.status()["tuners"]["cpu"]["steps"] > TOKENS

    eventually(has_more_steps_than_one_answer)
    server.pin(2)
    before = server.status()
    (actor,) = server.named("ray::Autotuner")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.complete, PROMPT, TOKENS)
        actor.kill()
        meanwhile = server.http.get("/speculation").json()
        assert answer.result().choices[0].text == plain_text(PROMPT, TOKENS)
    assert (meanwhile["autotuner"], meanwhile["pinned"]) == ("unreachable", 2)

    eventually(lambda: server.status()["drafted_tokens"] > before["drafted_tokens"])
    after = server.status()
    assert (after["autotuner"], after["pinned"]) == ("tuning", 2)
    assert after["tuners"]["cpu"]["steps"] < before["tuners"]["cpu"]["steps"]
    assert len(after["tuners"]["cpu"]["predictions"]) == 3


def test_an_engines_gloo_groups_share_one_polling_thread(server):
    assert list(map(polling_threads, server.engines())) == [1]


def test_health_fails_while_the_engine_is_frozen(server):
    (engine,) = server.engines()
    engine.send_signal(signal.SIGSTOP)
    eventually(lambda: server.http.get("/health").status_code == 503, FROZEN_ENGINE_SECONDS)
