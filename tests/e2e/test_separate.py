"""Separate drafters under Ray Serve: found, restarted and scaled away."""

import contextlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.collector import collecting
from tests.servers import BIN, HANG_SECONDS, eventually, paceline, serving, write_config
from tests.tiny import args_for

TOKENS = 1500


def stream_through(server, fault, expected):
    stream = server.complete("Hi", TOKENS, stream=True)
    text = "".join(next(stream).choices[0].text for _ in range(30))
    fault()
    assert text + "".join(chunk.choices[0].text for chunk in stream) == expected


def drafts_flow(server):
    before = server.status()["first_drafts"]["accepted_tokens"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: server.complete("Hi", 200), range(3)))
    return server.status()["first_drafts"]["accepted_tokens"] > before


def drafters(server):
    return [p for p in server.descendants() if "draft" in p.cmdline()]


@pytest.mark.extended
def test_two_targets_share_a_drafter_that_is_killed_and_returns(models, tmp_path, plain_text):
    args = args_for(models, "separate")
    args["target"]["replicas"] = 2
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(collecting())
        args["tracing"] = {"endpoint": collector.http, "service_name": "two"}
        server = stack.enter_context(serving(tmp_path, args))
        eventually(lambda: [d["targets"] for d in server.status()["drafters"]] == [2])
        server.pin(3)
        eventually(lambda: drafts_flow(server))
        (before,) = eventually(lambda: [d for d in server.status()["drafters"] if d["hits"]])
        assert 0 < before["hit_rate"] <= 1
        assert before["id"] in paceline("top", server.url).stdout
        waits = eventually(lambda: [s for s in collector.spans if s.name == "drafter"])
        assert waits[-1].facts["service.name"] == "two"
        eventually(lambda: any(s.name == "drafter" and s.end > s.start for s in collector.spans))
        waited = [s for s in server.samples() if s.name == "paceline_drafter_wait_seconds_total"]
        assert {s.labels["replica"] for s in waited} == {
            r["id"] for r in server.status()["replicas"]
        }
        assert sum(sample.value for sample in waited) > 0
        assert "secret" not in server.http.get("/speculation").text

        stream_through(server, drafters(server)[0].kill, plain_text("Hi", TOKENS))
        eventually(lambda: {d["id"] for d in server.status()["drafters"]} - {before["id"]})
        eventually(lambda: drafts_flow(server))
        server.press_ctrl_c()
        assert server.process.wait(HANG_SECONDS) == 0
        eventually(lambda: not server.descendants())


@pytest.mark.extended
def test_a_drafter_is_scaled_away_in_mid_stream(models, tmp_path, plain_text):
    args = args_for(models, "separate")
    args["drafter"]["replicas"] = 2
    with serving(tmp_path, args, launcher="serve") as server:
        eventually(lambda: [d["targets"] for d in server.status()["drafters"]] == [1, 1])
        server.pin(3)
        (replica,) = server.status()["replicas"]
        fewer = [{"name": "Drafter", "num_replicas": 1}]
        config = write_config(tmp_path, args, server.http.base_url.port, deployments=fewer)
        dashboard = re.search(r"dashboard at \S*?(127\.0\.0\.1:\d+)", server.log)[1]
        command = [BIN / "serve", "deploy", "--address", f"http://{dashboard}", config]
        with subprocess.Popen(command, env=os.environ | {"RAY_AUTH_MODE": "token"}) as deploy:

            def both_streams_survive_until_it_has_gone():
                with ThreadPoolExecutor() as pool:
                    texts = pool.map(lambda _: server.complete("Hi", TOKENS).choices[0].text, "ab")
                    assert set(texts) == {plain_text("Hi", TOKENS)}
                return len(drafters(server)) == 1

            eventually(both_streams_survive_until_it_has_gone)
        assert deploy.returncode == 0
        eventually(lambda: drafts_flow(server))
        assert server.status()["replicas"][0]["id"] == replica["id"]
