import json
from pathlib import Path

import pytest

from drafting.counts import Tally
from drafting.errors import PacelineError
from serve.bench.load import Endpoint, Load, requests
from serve.bench.prompts import read_prompts, read_workloads
from serve.bench.report import render
from serve.bench.results import read_results, write_results
from serve.bench.summary import caveats, comparisons, rows
from serve.cli.verify import judge_acceptance
from tests.servers import paceline

SAMPLE = Path(__file__).parent.parent / "samples" / "bench-v1.json"
SAMPLE_2 = SAMPLE.with_name("bench-v2.json")
SAMPLE_3 = SAMPLE.with_name("bench-v3.json")
PROMPTS = [[{"role": "user", "content": text}] for text in ("Où est\u2028la gare?", "two")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Où est\u2028la gare?\ntwo".encode()),
        ("p.txt", "\ufeffOù est\u2028la gare?\r\n\r\n two \r\n".encode()),
        ("p.txt", "Où est\u2028la gare?\rtwo".encode("utf-16")),
        ("p.JSONL", '\ufeff{"Prompt": "Où est\u2028la gare?", "id": 1}\r\n\r\n"two"\r\n'.encode()),
        ("p", "\n".join(json.dumps({"messages": m}) for m in PROMPTS).encode()),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("content", "told"),
    [(b"\n", "no prompts"), (b'{"prompt": "a"}\n\n{"pro', "line 3"), (b'{"text": "a"}', "line 1")],
)
def test_bad_prompt_files(tmp_path, content, told):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(PacelineError, match=told):
        read_prompts(tmp_path / "p.jsonl")


def test_a_shifting_load_visits_each_workload_at_each_level():
    phases = list(Load(read_workloads([]), [1, 32], shift=True, requests=4).phases())
    shape = [(name, level, len(prompts)) for name, level, prompts in phases]
    assert shape == [(w, *rest) for w in ("chat", "code", "maths") for rest in ((1, 4), (32, 32))]
    assert phases[1][2][0] not in phases[0][2]


def test_each_repeat_and_group_has_fresh_prompts():
    load = Load(read_workloads([]), [1, 4], requests=2, repeats=3)
    turns = load.turns(0) + load.turns(1)
    assert [turn.number for turn in turns] == list(range(12))
    assert [turn.level for turn in turns] == [1, 4] * 6
    prompts = [json.dumps(prompt) for turn in turns for prompt in turn.prompts]
    assert len(set(prompts)) == len(prompts) == 36


def test_no_prompt_comes_twice_with_the_same_salt():
    turns = Load(read_workloads([]), [32], shift=True).turns()
    sent = [body for turn in turns for body in requests(Endpoint("", "m", True), turn, 8)]
    assert len({json.dumps(body) for body in sent}) == len(sent) == 9 * 32
    assert sent[0]["cache_salt"] == sent[1]["cache_salt"]
    assert "cache_salt" not in requests(Endpoint("", "m", False), turns[0], 8)[0]


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_2, SAMPLE_3])
def test_stored_results_open_whole(sample, tmp_path):
    write_results(read_results(sample), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(sample.read_text())
    assert [path.name for path in tmp_path.iterdir()] == ["again.json"]


@pytest.mark.parametrize(
    ("sample", "told"),
    [
        (SAMPLE, ["AMD EPYC", "so no interval", "one after another", "ready after 93 s"]),
        (SAMPLE_2, ["AVX2", "6 pairs", "took turns", "float32, eager", "not int8", "GiB of RAM"]),
    ],
)
def test_stored_results_print_and_render(sample, told, tmp_path):
    done = paceline("bench", sample, "--report", tmp_path / "page.html")
    for text in (done.stdout, (tmp_path / "page.html").read_text()):
        for words in [*told, "vLLM, no speculation", "best fixed K", "best hand-tuned vLLM"]:
            assert words in text


def test_the_verdict_ends_the_output_and_leads_the_page(tmp_path):
    done = paceline("bench", SAMPLE_3, "--report", tmp_path / "page.html")
    page, last = (tmp_path / "page.html").read_text(), done.stdout.splitlines()[-1]
    assert "auto is 1.70x as fast as no speculation (95% interval 0.26 to 10.96" in last
    assert page.index(last) < page.index("<h1>")
    for text in (done.stdout, page):
        for words in ("p50", "p95", "p99", "1,005", "182.6", "Ignored in the files: id"):
            assert words in text


def test_ratios():
    results = read_results(SAMPLE)
    results.arms = results.arms[:4]
    for arm, seconds in zip(results.arms, (1, 2, 1.5, 0.8), strict=True):
        for phase in arm.phases:
            phase.output_tokens, phase.seconds = 100, seconds
            phase.output_tokens_per_second = 100 / seconds
    found, once = comparisons(results), "(one pair of each phase, so no interval) over"
    assert found["At 1 stream"] == [
        f"2.00x {once} vLLM, no speculation",
        f"0.80x {once} the best fixed K (vLLM K=3)",
        f"0.80x {once} the best hand-tuned vLLM (vLLM K=3)",
    ]
    assert found["Over all phases"] == [
        f"2.00x {once} vLLM, no speculation",
        f"1.50x {once} vLLM K=1",
        f"0.80x {once} vLLM K=3",
    ]


def test_the_best_peer_is_chosen_by_its_own_pairs():
    """The machine was twice as fast for the second group."""
    results = read_results(SAMPLE_2)
    ours, without, fixed = results.arms
    like = ours.phases[0]

    def phases(rates):
        changes = ({"turn": n, "output_tokens_per_second": rate} for n, rate in rates.items())
        return [like.model_copy(update=change) for change in changes]

    ours.phases = phases({0: 10, 1: 12, 2: 20, 3: 24})
    without.phases, fixed.phases = phases({0: 10, 1: 12}), phases({2: 16, 3: 19.2})
    assert comparisons(results) == {
        "At 1 stream": [
            "1.00x (1.00 to 1.00, 2 pairs) over vLLM, no speculation",
            "1.25x (1.25 to 1.25, 2 pairs) over the best fixed K (vLLM K=3)",
            "1.00x (1.00 to 1.00, 2 pairs) over the best hand-tuned vLLM (vLLM, no speculation)",
        ]
    }


def test_a_run_that_ended_early_shows_what_it_has():
    results = read_results(SAMPLE_2)
    results.finished = False
    del results.arms[2].phases[1:]
    assert (
        "(one pair, so no interval) over the best fixed K" in comparisons(results)["At 1 stream"][1]
    )
    assert len(comparisons(results)["At 4 streams"]) == 1
    assert [len(section) for section in rows(results)] == [3, 2, 2, 2, 2, 2]
    assert "ended early" in render(results)


def test_a_peer_that_took_no_turns_with_paceline_is_named():
    results = read_results(SAMPLE_2)
    assert "drift" not in " ".join(caveats(results))
    results.arms[2].alternated = False
    assert "vLLM K=3 ran after Paceline" in " ".join(caveats(results))


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_2])
def test_the_report_is_self_contained_and_keeps_text_as_text(sample):
    results = read_results(sample)
    results.model = results.arms[0].name = results.arms[0].phases[0].workload = "<script>"
    results.arms[0].has = ["<script>"]
    results.arms[0].phases[0].k_over_time = [(0.1, 2)]
    results.arms[1].name = results.hardware["cpu"] = "<script>"
    page = render(results)
    assert page.count("<svg") == 2
    assert 'class="heat"' in page
    assert "<script" not in page
    assert "http" not in page.replace("http://www.w3.org/2000/svg", "")


def test_the_terminal_keeps_text_as_text(tmp_path):
    results = read_results(SAMPLE_2)
    results.arms[1].name, results.arms[1].has = "[/b]", ["[red]:smile:"]
    write_results(results, tmp_path / "results.json")
    assert "[/b]: [red]:smile:" in paceline("bench", tmp_path / "results.json").stdout


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["bench", "127.0.0.1:9"], "no answer from"),
        (["top", "127.0.0.1:9"], "no answer from"),
        (["verify", "ftp://x"], "no address"),
        (["bench", "127.0.0.1:9", "--concurrency", "1,0"], "--concurrency"),
        (["bench", "127.0.0.1:9", "--json", "no/such/folder.json"], "--json"),
        (["bench", "127.0.0.1:9", "--peer-arg", "dtype=half"], "--peer-arg is for starting"),
        (["bench", "config.yaml", "--peer-arg", "dtype"], "write NAME=VALUE"),
        (["bench", "127.0.0.1:9", "--k", "0,fast"], "whole numbers from 0 to 64 or auto"),
        (["bench", "127.0.0.1:9", "log.jsonl"], "Traffic goes after --prompts"),
        (["bench", "127.0.0.1:9", "--prompts", "README.md", "--json", "README.md"], "overwrite"),
        (["bench", "missing.yaml"], "cannot read missing.yaml"),
    ],
)
def test_mistakes_get_a_message(words, told):
    done = paceline(*words)
    assert done.returncode == 1
    assert told in done.stderr
    assert "Traceback" not in done.stderr


def test_acceptance_that_collapses_only_in_a_batch_is_unhealthy():
    alone, together = Tally(0, 100, (100,), (80,)), Tally(0, 100, (100,), (30,))
    judge_acceptance("dflash", 1, alone, alone, 0.2)
    with pytest.raises(PacelineError, match="80% alone to 30% in a batch"):
        judge_acceptance("dflash", 1, alone, together, 0.2)
