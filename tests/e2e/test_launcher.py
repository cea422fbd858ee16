"""`paceline run`, from its start to its drain."""

import contextlib
import json
import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from drafting.engine.cpu.environment import usable_cores
from serve.bench.ports import free_port
from serve.deployments.history_loop import SWAP_SECONDS
from tests.servers import (
    HANG_SECONDS,
    eventually,
    on_the_v2_runner,
    paceline,
    serving,
    write_config,
)
from tests.tiny import args_for


def one_drafts_from_the_others_answer(server):
    body, seen = {"ignore_eos": True, "cache_salt": uuid.uuid4().hex}, []
    for wait in (2 * SWAP_SECONDS + 1, 4, 0):  # for both replicas to swap, and then for metrics
        samples = server.samples()
        seen.append({(s.name, *s.labels.values()): s.value for s in samples if s.value})
        if wait:
            client = {"Authorization": f"Bearer {uuid.uuid4()}"}  # or it goes where its cache is
            server.complete("Hello", 40, extra_body=body, extra_headers=client)
            time.sleep(wait)

    def risen(turn, *words):
        keys = (key for key, value in seen[turn + 1].items() if value > seen[turn].get(key, 0))
        return {word for key in keys if set(words) <= set(key) for word in key} & replicas

    replicas = {replica["id"] for replica in server.status()["replicas"]}
    first = risen(0, "vllm:request_success_total")
    return first and risen(1, "paceline_source_accepted_tokens_total", "history") - first


def test_a_fleet_with_a_useless_drafter_from_start_to_ctrl_c(models, tmp_path, plain_text):
    args = args_for(models, "useless")
    args["target"]["replicas"] = 2
    args["autotune"] = {"state_path": str(tmp_path / "state.json")}
    with serving(tmp_path, args) as server:
        eventually(lambda: f"curl {server.url}/v1/chat/completions" in server.log)
        assert eventually(lambda: len((s := server.status())["replicas"]) == 2 and s)["k"] > 0

        # Everything listens on loopback, and the process that asks for cloud metadata is absent.
        for process in server.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers
                assert "dashboard.py" not in " ".join(process.cmdline())
                for connection in process.net_connections():
                    for address in (connection.raddr, connection.laddr):
                        assert not address or address.ip.endswith(("127.0.0.1", "::1")), process

        engines = server.engines()
        assert [engine.nice() for engine in engines] == [os.nice(0)] * 2
        if len(usable_cores()) <= 8:  # then no thread is bound, least of all both to one core
            assert all(set(e.cpu_affinity()) == os.sched_getaffinity(0) for e in engines)
        eventually(lambda: "runs in float32, because the config says so" in server.log)

        def everyone_has_stopped_drafting_and_says_why():
            """On a busy host, K may reach 0 before enough drafts have failed for a warning."""
            with ThreadPoolExecutor() as pool:
                texts = pool.map(lambda _: server.complete("Hi", 300).choices[0].text, range(4))
                assert set(texts) == {plain_text("Hi", 300)}
            status = server.status()
            stopped = all(r["k"] == 0 and r["tokens_per_second"] for r in status["replicas"])
            return stopped and status["warnings"] and "collapsed" in status["warnings"][0]

        eventually(everyone_has_stopped_drafting_and_says_why)
        eventually(lambda: "warning: Acceptance has collapsed" in server.log)
        eventually(lambda: one_drafts_from_the_others_answer(server))
        done = paceline("verify", server.url, "--max-tokens", 20)
        assert done.returncode == 1
        assert "acceptance is unhealthy" in done.stderr

        stream = server.complete("Hi", 1500, stream=True)
        text = next(stream).choices[0].text
        server.press_ctrl_c()
        assert text + "".join(chunk.choices[0].text for chunk in stream) == plain_text("Hi", 1500)
        assert server.process.wait(HANG_SECONDS) == 0
        eventually(lambda: not server.descendants())
        assert "Traceback" not in server.log
    assert json.loads((tmp_path / "state.json").read_text())["by_hardware"]["cpu"]["costs"]


@pytest.mark.extended
def test_verify_fails_on_an_engine_that_accepts_wrong_drafts(models, tmp_path):
    args = args_for(models, "useless", max_k=1, max_model_len=256, max_num_seqs=4)
    args["drafter"]["speculative_args"] = {
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2,
    }
    key = {"VLLM_API_KEY": "sesame"}
    # Only the V2 runner has this mode on a CPU.
    with serving(tmp_path, args, env=key, runtime_env=on_the_v2_runner(tmp_path)) as server:
        assert server.http.put("/speculation", json={"pinned": 1}).status_code == 401
        done = paceline(
            "verify", server.url, "--concurrency", 2, "--max-tokens", 4, env=os.environ | key
        )
        assert done.returncode == 1
        assert "K=0, concurrent" in done.stdout
        assert "K=1, alone: first divergence at token" in done.stderr
        assert "log-probability gap" in done.stderr
        assert server.status()["pinned"] is None


@pytest.mark.extended
def test_an_engine_that_cannot_start_ends_the_run_with_the_cause(models, tmp_path):
    too_much = 2 * psutil.virtual_memory().total
    args = args_for(models, "draft_model", kv_cache_memory_bytes=too_much)
    with serving(tmp_path, args, wait=False) as server:
        eventually(lambda: not server.descendants() and server.process.poll() is not None)
        assert server.process.returncode == 1
        assert "less than requested memory" in server.log
        assert "Traceback" not in server.log


@pytest.mark.extended
@pytest.mark.parametrize("launcher", ["paceline", "serve"])
def test_an_option_that_only_the_replica_checks_is_named(models, tmp_path, launcher):
    args = args_for(models, "draft_model", tool_call_parser="qwen3xml")
    with serving(tmp_path, args, launcher, wait=False) as server:
        told = "target.engine_args.tool_call_parser: is 'qwen3xml'; did you mean 'qwen3_xml'?"
        eventually(lambda: told in server.log)
        if launcher == "paceline":
            assert server.process.wait(HANG_SECONDS) == 1
            assert re.search(r"line \d+: target.engine_args.tool_call_parser", server.log)
            assert "Traceback" not in server.log


@pytest.mark.extended
def test_a_missing_gpu_is_refused_at_once(models, tmp_path):
    args = args_for(models, "draft_model")
    args["target"] |= {"accelerator": "MI355X", "tensor_parallel_size": 2}
    done = paceline("run", write_config(tmp_path, args, free_port()))
    assert done.returncode == 1
    assert "1 x 2 MI355X GPUs are needed" in done.stderr
