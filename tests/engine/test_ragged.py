"""On a V2 runner every step of decodes can replay a full graph, whatever cut some drafts short."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.worker.gpu import model_runner

from drafting.engine.patches.draft_order import DRAFT_ORDER
from tests.engine.ragged import KINDS, K
from tests.engine.scenario import in_a_process
from tests.tiny import args_for

SAMPLINGS = {"greedy": "greedy", "seeded": "seeded", "unseeded": "greedy"}
"""Each with the one whose tokens it must have."""
CASES = [
    ("separate", "V2", False),
    ("itself", "async", False),
    ("itself", "V2", False),
    ("eagle3", "V2", True),
]


@pytest.fixture(scope="module")
def played(models):
    def play(pair, runner, lookup):
        args = args_for(models, pair, max_model_len=128, max_num_seqs=8)
        args["drafter"]["lookup"] = {"enabled": lookup}
        return in_a_process("ragged", args=args, runner=runner)

    with ThreadPoolExecutor(1) as pool:  # a future keeps a failure too
        started = cache(lambda *case: pool.submit(play, *case))
        yield lambda *case: started(*case).result()


@pytest.mark.extended
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
class TestRaggedBatches:
    def test_every_step_has_one_length(self, played, case):
        shapes = played(*case)["shapes"]
        assert None not in shapes
        assert K + 1 in shapes

    def test_padding_changes_no_token(self, played, case):
        result = played(*case)
        for sampling, like in SAMPLINGS.items():
            for name, got in result[sampling].items():
                plain = result["plain"][like]["grammar" if name == "grammar" else "free"]
                assert got["tokens"] == plain["tokens"], (sampling, name)

    def test_padding_is_in_no_count(self, played, case):
        result = played(*case)
        assert result["ours"] == result["vllm"]
        caps = {name: K if cap is None else cap for name, (_, cap) in KINDS.items()}
        caps["missed"] *= case[0] != "separate"
        for sampling in SAMPLINGS:
            for name, cap in caps.items():
                tally = result[sampling][name]["tally"]
                rounds = sum(tally["rounds_by_k"].values())
                assert tally["accepted"] <= tally["drafted"] <= cap * rounds, (sampling, name)
        assert result["greedy"]["max_k 1"]["tally"]["accepted"] > 0

    def test_a_batch_of_capped_requests_is_not_padded_to_k(self, played, case):
        shapes = set(played(*case)["capped_shapes"])
        assert None not in shapes
        if case[0] == "itself":  # schedulers that choose among sources go by prices
            assert max(shapes) == 2


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ({"cut": 2, "a": 4, "b": 4}, {"cut": [0], "a": [0] * 3, "b": [0] * 3}),
        ({"chunk": 8, "a": 1, "b": 1}, {}),
    ],
)
def test_on_mla_one_odd_request_does_not_turn_the_others_into_prefill(tokens, drafts):
    def decodes():
        order = model_runner.sort_batch_req_ids(tokens, drafts, 8)
        starts = torch.tensor([0, *(tokens[name] for name in order)]).cumsum(0)
        batch = SimpleNamespace(
            query_start_loc_cpu=starts,
            max_query_len=max(tokens.values()),
            num_reqs=len(tokens),
            num_actual_tokens=sum(tokens.values()),
        )
        return order[: split_decodes_and_prefills(batch, 8, require_uniform=True)[0]]

    DRAFT_ORDER.undo()
    assert "a" not in decodes()  # so vLLM still needs the patch
    with DRAFT_ORDER.applied():
        assert decodes() == ["a", "b"]
