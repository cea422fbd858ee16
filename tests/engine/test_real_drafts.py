"""On V2 with async scheduling, padding and drafts that the device trimmed are no rejections."""

import pytest

from drafting.sources import DRAFTER
from tests.engine.real_drafts import K
from tests.engine.scenario import in_a_process
from tests.tiny import args_for

pytestmark = pytest.mark.gpu


def check_totals(played):
    """Traces, Paceline's totals and vLLM's own metrics all follow the rounds."""
    rounds = []
    for request in played["requests"].values():
        _, drafted, accepted = map(sum, zip(*request["rounds"], strict=True))
        traced = [sum(counts[n] for counts in request["by_source"].values()) for n in (0, 1)]
        assert traced == [drafted, accepted]
        rounds.append(traced)
    assert played["ours"] == played["vllm"] == [*map(sum, zip(*rounds, strict=True))]


def copied(text):
    """How many tokens follow the last earlier place of its last two tokens, or else of one."""
    for n in (2, 1):
        if ends := [end for end in range(n, len(text)) if text[end - n : end] == text[-n:]]:
            return min(len(text) - ends[-1], K)
    return 0


@pytest.mark.parametrize("lookups", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_ngram_counts_only_what_it_found(models, lookups):
    args = args_for(models, "ngram", max_num_seqs=8)
    args["drafter"]["lookup"] = {"enabled": lookups}
    played, lengths = in_a_process("real_drafts", args=args), []
    for request in played["requests"].values():
        assert set(request["given"]) == {K}
        made = 1
        for source, drafted, accepted in request["rounds"]:
            lengths.append(copied(request["prompt"] + request["tokens"][:made]))
            assert source != DRAFTER or drafted == max(lengths[-1], accepted)
            made += accepted + 1
    misses = lengths.count(0) / len(lengths)
    assert 0.5 < misses < 1
    assert played["coverage"] == pytest.approx(1 - misses, abs=0.05)
    assert played["first_drafts"][0] == pytest.approx(len(lengths) - lengths.count(0), abs=2)
    check_totals(played)


@pytest.mark.extended
def test_adaptive_verification_counts_only_what_the_target_saw(models):
    args = args_for(models, "eagle3", max_num_seqs=8)
    args["drafter"]["speculative_args"] = {"enable_adaptive_verification": True}
    played, lengths = in_a_process("real_drafts", args=args), set()
    for request in played["requests"].values():
        drafted = [drafted for _, drafted, _ in request["rounds"]]
        assert drafted == request["given"][: len(drafted)]
        lengths |= set(drafted)
    assert len(lengths) > 2
    check_totals(played)
