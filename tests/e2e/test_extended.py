"""A server for each test: too slow for every commit."""

import pytest

from serve.bench.results import read_results
from tests.servers import eventually, on_the_v2_runner, paceline, serving, write_config
from tests.tiny import args_for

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


def test_bench_compares_with_plain_vllm(models, tmp_path):
    config = write_config(tmp_path, args_for(models, "draft_model"))
    options = ["--k", "0,3", "--concurrency", "1,4", "--max-tokens", 30, "--shift"]
    done = paceline("bench", config, *options, "--json", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    ours, without, fixed = read_results(tmp_path / "results.json").arms
    assert [p.output_tokens for p in ours.phases] == [p.output_tokens for p in without.phases]
    assert without.phases[0].mean_accepted_length is None
    assert len(fixed.phases[0].acceptance_by_position) == 3
    assert "the best fixed K (vLLM K=3)" in done.stdout
