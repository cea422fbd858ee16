"""A separate drafter's engine, whose requests are rewound from branch to branch."""

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from drafting.checks.checkpoint import read_checkpoint
from drafting.engine.cpu.environment import usable_cores
from drafting.engine.cpu.precision import float32_context_bytes
from drafting.engine.drafter import memory
from drafting.engine.versions import release
from drafting.environment import BOUND_CORES
from drafting.spec import DrafterSpec
from tests.engine.drafter_rounds import K, write_attentive_model
from tests.engine.interpreter import interpreted_path
from tests.engine.scenario import in_a_process
from tests.servers import ROOT

LONG = 8192
RUNNER = "V1" if release().has_v1_runner else "V2"
V1 = [("V1", 60)] * release().has_v1_runner
RUNS = [*V1, pytest.param(("V2", 42), marks=pytest.mark.extended)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_attentive_model(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module", params=RUNS, ids=lambda run: run[0])
def result(request, model):
    runner, rounds = request.param
    return in_a_process("drafter_rounds", runner=runner, rounds=rounds, model=model, long=LONG)


def beside_reference(model, drafts):
    """Each draft's tokens and confidences, and those of another implementation with no cache."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    drafts = [draft for draft in drafts if draft[1]]
    assert len(drafts) > 10
    for context, tokens, confidences in drafts:
        with torch.no_grad():
            logits = reference(torch.tensor([context + tokens[:-1]]), use_cache=False).logits
        best = logits[0, -K:].softmax(-1).max(-1)
        yield tokens, confidences, best.indices.tolist(), best.values.tolist()


def assert_greedy(model, drafts):
    for tokens, confidences, best, chances in beside_reference(model, drafts):
        assert tokens == best
        assert confidences == pytest.approx(chances, abs=1e-3)  # a wrong key shows here first


def test_drafts_are_the_models_greedy_continuation_through_every_kind_of_upset(model, result):
    seen = result["seen"]
    assert all(seen[kind] for kind in ("rewound", "hits", "misses", "evicted", "preempted")), seen
    assert seen["leaked_blocks"] == 0
    assert_greedy(model, result["drafts"])


def test_a_rounds_work_on_the_host_does_not_grow_with_the_context(result):
    short, long, reopened = (result["work"][name] for name in ("short", "long", "reopened"))
    # A loop over the context's blocks in one step of the round would add more than this.
    assert long["lines"] - short["lines"] < 30 < reopened["lines"] - short["lines"]
    assert long["bytes"] - short["bytes"] < 2 * LONG < reopened["bytes"] - short["bytes"]


@pytest.mark.extended
def test_layers_with_a_sliding_window_are_rewound(models):
    result = in_a_process("drafter_rounds", runner=RUNNER, rounds=15, model=str(models / "gemma4"))
    assert result["seen"]["rewound"]
    assert_greedy(models / "gemma4", result["drafts"])


@pytest.mark.extended
def test_a_recurrent_state_is_not_rewound_and_drafts_all_the_same(models):
    """A CPU's kernels for it need bfloat16, in which near ties may fall either way."""
    job = {"runner": RUNNER, "rounds": 15, "model": str(models / "hybrid"), "dtype": "bfloat16"}
    result = in_a_process("drafter_rounds", **job)
    assert "rewound" not in result["seen"]
    same = [
        tokens == best for tokens, _, best, _ in beside_reference(job["model"], result["drafts"])
    ]
    assert sum(same) > 0.8 * len(same)


@pytest.mark.extended
def test_a_worker_in_a_process_of_its_own_is_rewound_too(model, monkeypatch):
    monkeypatch.setenv(BOUND_CORES, str(usable_cores()[0]))
    monkeypatch.setenv("PYTHONPATH", interpreted_path() if RUNNER == "V2" else str(ROOT))
    own = {"distributed_executor_backend": "mp"}
    result = in_a_process("drafter_rounds", runner=RUNNER, rounds=15, model=model, **own)
    assert result["seen"]["rewound"]
    assert_greedy(model, result["drafts"])


@pytest.mark.extended
def test_a_drafter_with_a_share_of_a_gpu_gets_a_cache_of_the_size_worked_out(model):
    """The machine's memory stands for the GPU's."""
    checkpoint, total = read_checkpoint(model), psutil.virtual_memory().total
    share = (5 << 29) / total / memory.USABLE
    own = {"max_num_batched_tokens": 256, "max_num_seqs": 6, "dtype": "float32"}
    size = memory.cache_bytes(DrafterSpec(model, False, share, own), checkpoint, total)
    job = {"runner": RUNNER, "rounds": 3, "model": model, "gpu_share": share}
    tokens = in_a_process("drafter_rounds", **job, **own)["cache_tokens"]
    assert float32_context_bytes([checkpoint], tokens) == pytest.approx(size, rel=0.01)
