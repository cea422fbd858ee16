"""A server for each test: too slow for every commit."""

import shutil
import time

import psutil
import pytest

from serve.bench import arms, comparison
from serve.bench.comparison import Comparison
from serve.bench.load import Load
from serve.bench.prompts import read_workloads
from serve.bench.results import read_results
from serve.bench.server import Server
from serve.config.file import read_config_file
from tests.servers import eventually, on_the_v2_runner, paceline, serving, write_config
from tests.tiny import args_for
from tests.unit.test_checks import edit

pytestmark = pytest.mark.extended


@pytest.mark.parametrize(
    "pair", ["native_mtp", "gemma4_mtp", "eagle3", "dflash", "dspark", "ngram"]
)
def test_each_method_serves_with_live_k(models, tmp_path, pair):
    args = args_for(models, pair, max_model_len=256, max_num_seqs=4)
    args["autotune"] = {"lengths": [0, 3]}
    env = on_the_v2_runner(tmp_path) if pair == "dspark" else {}  # it has no other
    with serving(tmp_path, args, runtime_env=env) as server:
        server.complete("abab abab abab", 40)
        eventually(lambda: server.status()["tuners"]["cpu"]["predictions"])
        done = paceline("verify", server.url, "--concurrency", 3, "--max-tokens", 16)
        assert done.returncode == 0, done.stderr
        status = server.status()
        assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


def test_a_hybrid_model_on_a_cpu_is_held_at_one_k(models, tmp_path):
    args = args_for(models, "hybrid", dtype="bfloat16", enable_prefix_caching=False)
    with serving(tmp_path, args) as server:
        refusal = server.http.put("/speculation", json={"pinned": 2})
        assert "hybrid model" in refusal.json()["error"]["message"]
        done = paceline("verify", server.url)
        assert done.returncode == 0, done.stderr
        assert list(server.status()["by_k"]) == ["4"]


def test_paceline_survives_the_pauses_of_a_benchmark(models, tmp_path):
    with serving(tmp_path, args_for(models, "draft_model")) as server:
        arm = Server(server.url, server.process.pid)
        text = server.complete("abab abab abab", 40).choices[0].text
        (replica,) = server.status()["replicas"]
        for seconds in (130, 35, *[2] * 5):  # the first two outlast Ray's and Serve's timeouts
            generated = server.metric("vllm:generation_tokens_total")
            arm.pause()
            time.sleep(seconds)
            assert {p.status() for p in server.descendants()} == {psutil.STATUS_STOPPED}
            arm.resume()
            time.sleep(1)
            assert server.metric("vllm:generation_tokens_total") == generated > 0
            assert server.complete("abab abab abab", 40).choices[0].text == text
        assert [r["id"] for r in server.status()["replicas"]] == [replica["id"]]


def test_bench_compares_with_plain_vllm(models, tmp_path):
    config = write_config(tmp_path, args_for(models, "draft_model"))
    options = ["--k", "0,3", "--concurrency", "1,4", "--max-tokens", 30, "--shift"]
    options += ["--repeats", 2, "--requests", 2, "--peer-arg", "max-num-batched-tokens=512"]
    done = paceline("bench", config, *options, "--json", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    results = read_results(tmp_path / "results.json")
    ours, without, fixed = results.arms
    for peer in (without, fixed):
        pairs = ours.pairs(peer)
        assert len(pairs) == 2 * 3 * 2
        assert [a.output_tokens for a, _ in pairs] == [b.output_tokens for _, b in pairs]
        assert peer.alternated
        assert "max_num_batched_tokens=512" in peer.has
    assert without.phases[0].mean_accepted_length is None
    assert len(fixed.phases[0].acceptance_by_position) == 3
    assert results.finished
    assert all(arm.memory_gib > 0.1 for arm in results.arms)
    assert "the best fixed K (vLLM K=3)" in done.stdout
    assert "the best hand-tuned vLLM" in done.stdout
    assert "6 pairs" in done.stdout
    assert results.hardware["cpu"] in done.stdout


def test_bench_compares_two_drafters_and_none_on_the_same_traffic(models, tmp_path):
    configs = {"good": args_for(models, "eagle3"), "useless": args_for(models, "useless")}
    configs["useless"]["autotune"] = {"enabled": False}
    configs["none"] = args_for(models, "eagle3", speculate=False)
    paths = [write_config(tmp_path, a).rename(tmp_path / f"{n}.yaml") for n, a in configs.items()]
    options = ["--rate", 2, "--requests", 4, "--max-tokens", 30, "--repeats", 2]
    done = paceline("bench", *paths, *options, "--json", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    good, useless, none = read_results(tmp_path / "results.json").arms
    assert [(arm.name, arm.k) for arm in (good, none)] == [("good.yaml", None), ("none.yaml", 0)]
    for peer in (useless, none):
        assert [(a.output_tokens, b.output_tokens) for a, b in good.pairs(peer)] == [(120, 120)] * 2
    assert useless.phases[0].acceptance_by_position
    assert not none.phases[0].acceptance_by_position
    assert "95% interval" in done.stdout.splitlines()[-1]


def test_peers_come_in_groups_and_then_alone_as_memory_runs_short(models, tmp_path, monkeypatch):
    (app,) = read_config_file(write_config(tmp_path, args_for(models, "draft_model"))).apps
    saved, up = [], []

    def save(results):
        saved.append(results)
        up.append(len(set(psutil.Process().children()) - others))

    others = set(psutil.Process().children())
    run = Comparison(Load(read_workloads([]), [1], False, 8, 1, repeats=2), save, print)
    available = iter([1 << 40, 0, 1 << 40, 0, 0])
    monkeypatch.setattr(comparison, "memory_bytes", lambda: (next(available), 1 << 40))
    results = run.of_arms([arms.plain(app, 0, {})] * 4, together=True, hardware={})
    assert [list(arm.by_turn()) for arm in results.arms] == [[0, 1, 2, 3], [0, 1], [2, 3], [2, 3]]
    assert [arm.alternated for arm in results.arms[1:]] == [True, True, False]
    assert up == [2, 2, 2, 2, 1, 1]
    assert [len(early.arms) for early in saved if not early.finished] == [2, 2, 3, 3, 4, 4]
    assert set(psutil.Process().children()) == others


def test_a_default_k_beyond_the_block_is_not_what_plain_serve_runs(models, tmp_path_factory):
    shelf = shutil.copytree(models, tmp_path_factory.mktemp("shelf") / "models")
    edit(shelf / "dflash", block_size=5)
    args = args_for(shelf, "dflash", max_model_len=256, max_num_seqs=4)
    del args["drafter"]["num_speculative_tokens"]
    with serving(shelf.parent, args, launcher="serve") as server:
        server.complete("abab abab abab", 20)
        status = server.status()
        assert (status["max_k"], status["lengths"]) == (4, [0, 1, 3, 4])
        assert status["replicas"][0]["self_tested"][-1] == 4
