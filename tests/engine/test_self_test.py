"""The self-test on real engines, each with a fault or an option of its own."""

import pytest

from tests.engine.device import GPU
from tests.engine.scenario import in_a_process
from tests.tiny import args_for

pytestmark = pytest.mark.extended

EVERY_K = [0, 1, 2, 3, 4]


def passed(lengths):
    return {"lengths": lengths, "skipped": None}


@pytest.mark.gpu
@pytest.mark.parametrize("pair", ["eagle3", "dflash", "hybrid"])
def test_a_sound_engine_passes_in_bfloat16_with_the_default_kernels(models, pair):
    args = args_for(models, pair, dtype="bfloat16", enable_prefix_caching=False)
    lengths = [4] if pair == "hybrid" and not GPU else EVERY_K
    assert in_a_process("proof", args=args, trials=[lengths]) == [passed(lengths)]


def test_it_catches_vllms_wrong_tokens_for_a_hybrid_model_below_the_largest_k(models):
    options = {"dtype": "bfloat16", "enable_prefix_caching": False}
    args = args_for(models, "hybrid", worker_cls="tests.e2e.liar.Unheld", **options)
    trials = [[4], *([k, 4] for k in range(4))]
    largest, *others = in_a_process("proof", args=args, trials=trials, unheld=True)
    assert largest == passed([4])
    for k, refusal in enumerate(others):
        assert f"failed its self-test: at K={k}," in refusal


def test_a_fault_at_one_of_twenty_k_values_fails_it_and_so_does_an_exception(models):
    args = args_for(models, "eagle3", max_k=19, worker_cls="tests.e2e.liar.LiarAtThree")
    others = [k for k in range(20) if k != 3]
    trials = [others, [*range(20)]]
    without, wrong, broken = in_a_process("proof", args=args, trials=trials, breaks=True)
    assert without == passed(others)
    assert "failed its self-test: at K=3," in wrong
    assert "self-test broke off with ZeroDivisionError" in broken


@pytest.mark.parametrize(
    "options",
    [
        {"max_model_len": 24, "max_num_seqs": 1},
        {"skip_tokenizer_init": True, "max_num_queued_reqs": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_fits_itself_to_a_limited_engine(models, options):
    args = args_for(models, "draft_model", **options)
    assert in_a_process("proof", args=args, trials=[EVERY_K]) == [passed(EVERY_K)]


def test_without_a_model_to_draft_it_still_verifies_each_k(models):
    lengths = [0, 1, 3, 7, 15, 31]
    args = args_for(models, "lookup", max_k=31)
    assert in_a_process("proof", args=args, trials=[lengths]) == [passed(lengths)]


def test_it_names_the_option_that_rules_it_out(models):
    args = args_for(models, "draft_model", max_logprobs=0)
    (result,) = in_a_process("proof", args=args, trials=[EVERY_K])
    assert result["lengths"] == []
    assert "max_logprobs" in result["skipped"]


@pytest.mark.parametrize(("lookups", "lengths"), [(True, EVERY_K), (False, [0])])
def test_without_its_separate_drafters_only_lookups_give_it_drafts(models, lookups, lengths):
    args = args_for(models, "separate")
    args["drafter"]["lookup"] = {"enabled": lookups}
    (result,) = in_a_process("proof", args=args, trials=[EVERY_K])
    assert result["lengths"] == lengths
    assert result["skipped"] is None if lookups else "separate drafters" in result["skipped"]
