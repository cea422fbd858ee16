import json
from pathlib import Path

import pytest

from drafting.faults import PacelineError
from drafting.totals import Tally
from serve.bench.load import Load
from serve.bench.prompts import read_prompts, read_workloads
from serve.bench.report import render
from serve.bench.results import read_results
from serve.cli.verify import judge_acceptance
from tests.servers import paceline

SAMPLE = Path(__file__).parent.parent / "samples" / "bench-v1.json"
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


def test_version_1_results_open_whole():
    assert json.loads(read_results(SAMPLE).model_dump_json(exclude_unset=True)) == json.loads(
        SAMPLE.read_text()
    )


def test_ratios():
    results = read_results(SAMPLE)
    results.arms = results.arms[:4]
    for arm, seconds in zip(results.arms, (1, 2, 1.5, 0.8), strict=True):
        for phase in arm.phases:
            phase.output_tokens, phase.seconds = 100, seconds
            phase.output_tokens_per_second = 100 / seconds
    first, *_, mean = results.comparisons()
    assert first == "At 1 stream: 2.00x vLLM, no speculation; 0.80x the best fixed K (vLLM K=3)"
    assert mean.endswith("2.00x vLLM, no speculation; 1.50x vLLM K=1; 0.80x vLLM K=3")


def test_the_report_is_self_contained_and_keeps_text_as_text():
    results = read_results(SAMPLE)
    results.model = results.arms[0].name = results.arms[0].phases[0].workload = "<script>"
    page = render(results)
    assert page.count("<svg") == 2
    assert 'class="heat"' in page
    assert "<script" not in page
    assert "http" not in page.replace("http://www.w3.org/2000/svg", "")


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["bench", "127.0.0.1:9"], "no answer from"),
        (["top", "127.0.0.1:9"], "no answer from"),
        (["verify", "ftp://x"], "no address"),
        (["bench", "127.0.0.1:9", "--concurrency", "1,0"], "--concurrency"),
        (["bench", "127.0.0.1:9", "--json", "no/such/folder.json"], "--json"),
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
