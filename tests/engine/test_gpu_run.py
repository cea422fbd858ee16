"""`make test-gpu` itself, as far as it runs without a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from drafting.engine.arguments import Arguments
from drafting.engine.options import paceline_options
from serve.config import Config
from tests.engine.device import method_of, placed, vouch_for
from tests.engine.scenario import ROOT
from tests.engine.test_gpu_path import gpu_config
from tests.engine.test_methods import METHODS
from tests.gpu import host
from tests.tiny import args_for

without_a_gpu = pytest.mark.skipif(any(map(os.path.exists, host.DRIVERS)), reason="it may have one")

REPORTED = """
import json, sys, pytest
from tests.gpu.report import Report
report = Report()
pytest.main([sys.argv[1], "--rootdir", sys.argv[1], "-p", "no:terminal"], plugins=[report])
print(report.text({"GPU": "[none]"}, [json.dumps({"method": m}) for m in ("mtp", "ngram", "mtp")]))
"""
SOME_FAIL = """
import pytest
from tests.engine.scenario import in_a_process

@pytest.fixture(scope="module")
def dead():
    in_a_process("scenario", args={}, runner="V2")

@pytest.mark.parametrize("n", range(5))
def test_shared(dead, n): ...
def test_right(): ...
def test_wrong(): assert 1 + 1 == 3
def test_skipped(): pytest.skip()
"""
CUT_SHORT = """
def test_right(): ...
def test_interrupted(): raise KeyboardInterrupt
"""


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def report_on(tests, folder):
    (folder / "test_some.py").write_text(tests)
    return words(run(sys.executable, "-c", REPORTED, folder).stdout)


@without_a_gpu
def test_without_a_gpu_it_says_so_and_fails_even_in_a_bare_python(monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # those of `make test`
    done = run("make", "test-gpu", f"PYTHON={sys.executable} -S")
    assert done.returncode
    assert done.stderr.startswith("No GPU: ")
    assert "Nothing was tested" in done.stderr


@without_a_gpu
def test_a_driver_alone_is_no_gpu():
    assert "finds none, though a driver is there" in host.why_no_gpu(["/dev/null"])


def test_it_names_what_a_python_lacks():
    asks = "from tests.gpu.host import *; print(why_no_gpu(['/dev/null']), why_not_ready())"
    said = run(sys.executable, "-S", "-c", asks).stdout
    assert "has no vLLM" in said
    assert said.endswith("-m pip install pytest pytest-timeout hypothesis .\n")
    assert host.why_not_ready() is None


@pytest.mark.parametrize(("hip", "kind", "amd"), [("7.2", "gfx950", True), (None, "sm_95", False)])
def test_the_report_names_the_gpus_and_no_secret(monkeypatch, hip, kind, amd):
    monkeypatch.setattr("torch.version.hip", hip)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    gpu = SimpleNamespace(name="G", major=9, minor=5, total_memory=288 << 30)
    gpu.gcnArchName = "gfx950:sramecc+:xnack-"
    facts = host.facts([gpu, gpu])
    assert facts["GPU"] == f"2 x G ({kind}, 288 GiB)"
    assert "VLLM_ROCM_USE_AITER=1" in facts["Variables"]
    assert "secret" not in str(facts)
    target = {"model": "m", "accelerator": host.accelerator()}
    assert Config.model_validate({"target": target}).accelerator.is_amd == amd


@pytest.mark.extended
def test_the_report_gives_each_cause_once(tmp_path):
    lines = report_on(SOME_FAIL, tmp_path)
    assert lines[2].startswith("Result: FAILED: 1 passed, 6 failed, 1 skipped, 0 not run")
    assert {"GPU: [none]", "test_some.py 1 6 1", "assert (1 + 1) == 3", "and 2 more"} <= {*lines}
    assert (lines.count("mtp"), lines.count("ngram")) == (1, 1)
    assert sum("ValidationError: 1 validation error" in line for line in lines) == 1
    assert len(lines) < 25


def test_a_run_that_is_cut_short_has_not_passed(tmp_path):
    assert (
        "INCOMPLETE: 1 passed, 0 failed, 0 skipped, 1 not run" in report_on(CUT_SHORT, tmp_path)[2]
    )


@pytest.mark.parametrize(("graphs", "is_async", "why"), [(0, True, "graph"), (9, False, "async")])
def test_an_engine_that_fell_back_fails_its_tests(graphs, is_async, why):
    vouch_for({"full graphs": 9, "async": True}, is_async=True, on_a_gpu=True)
    with pytest.raises(AssertionError, match=f"^[^:]*{why}"):
        vouch_for({"full graphs": graphs, "async": is_async}, is_async=True, on_a_gpu=True)


@pytest.mark.parametrize("accelerator", ["MI355X", "H100"])
def test_vllm_parses_what_each_method_gets_on_a_gpu(models, accelerator):
    parser = Arguments()
    for pair in METHODS:
        config = Config.model_validate(placed(args_for(models, pair), accelerator))
        parsed = parser.parse(paceline_options(config.engine_spec()))
        assert (parsed.enforce_eager, parsed.attention_backend) == (False, "TRITON_ATTN")
        assert "cpu" not in parsed.worker_cls
        if drafter := config.drafter_spec():
            assert not drafter.on_cpu
            assert not drafter.engine_args["enforce_eager"]


@pytest.mark.parametrize("pair", ["separate", "lookup", "eagle3"])
def test_the_report_names_a_method_as_a_config_does(models, pair):
    assert method_of(gpu_config(models, pair)[2]) == pair


@pytest.mark.extended
def test_it_selects_every_method_and_nothing_that_needs_a_cpu(tmp_path):
    options = "--on-cpu", "--report", tmp_path / "report", "--collect-only", "-q"
    tests = [t for t in words(run(sys.executable, "-m", "tests.gpu", *options).stdout) if "::" in t]
    for method in METHODS:
        assert sum(f"test_text_is_the_targets_own[{method}-" in test for test in tests) == 1
    assert len({test.partition("::")[0] for test in tests}) == 6
    assert not [test for test in tests if "V1" in test or "lora" in test]


@pytest.mark.extended
def test_a_rehearsal_ends_in_a_report_that_claims_no_gpu(tmp_path):
    options = "--on-cpu", "--report", tmp_path / "report", "-k", "adaptive or kernel_drafts"
    done = run(sys.executable, "-m", "tests.gpu", *options)
    report = (tmp_path / "report").read_text()
    assert not done.returncode, done.stdout[-4000:]
    assert report in done.stdout
    assert "PASSED: 2 passed" in report
    assert "says nothing about a GPU" in report
    assert "target eagle3 float32 1 CPU_ATTN NONE 0 True" in words(report)
