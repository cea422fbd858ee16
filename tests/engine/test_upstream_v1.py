"""The faults that Paceline patches in the V1 model runner are still there."""

import sys

import pytest
import torch
import vllm
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessors, MinTokensLogitsProcessor
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from tests.engine.test_upstream_faults import unpatched  # noqa: F401

CPU = torch.device("cpu")
STOP, WORD = 0, 1


@pytest.fixture(scope="module", autouse=True)
def _cpu_kernels():
    """What vLLM's worker does as it starts."""
    current_platform.import_kernels()
    with pytest.MonkeyPatch.context() as hidden:  # vLLM scans all modules, and trips over these
        for name in [name for name in sys.modules if name.startswith("llvmlite")]:
            hidden.delitem(sys.modules, name)
        current_platform.register_triton_kernel_overrides()


@pytest.fixture
def _unwritten_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.usefixtures("_unwritten_memory_is_nan")
def test_the_temperatures_of_drafts_are_left_unwritten():
    expand = rejection_sampler.expand_batch_to_tokens
    ends = torch.tensor([2, 3], dtype=torch.int32)
    assert expand(torch.tensor([7, 9]), ends, 3).tolist() == [7, 7, 9]  # int64 alone works
    assert expand(torch.tensor([0.7, 0.9]), ends, 3).isnan().all()


def test_top_k_raises_in_a_step_without_drafts():
    top_k_top_p = rejection_sampler.apply_top_k_top_p
    with pytest.raises(RuntimeError, match=r"max\(\).*numel\(\) == 0"):
        top_k_top_p(torch.zeros(0, 8), torch.zeros(0, dtype=torch.int32), None)


def greedy_sampling(min_tokens):
    """For one request that has no output yet."""
    params = vllm.SamplingParams(temperature=0, min_tokens=min_tokens, stop_token_ids=[STOP])
    processor = MinTokensLogitsProcessor(None, CPU, is_pin_memory=False)
    processor.update_state(BatchUpdate(1, removed=[], added=[(0, params, [], [])], moved=[]))
    return SamplingMetadata(
        temperature=None,
        all_greedy=True,
        all_random=False,
        top_p=None,
        top_k=None,
        generators={},
        max_num_logprobs=None,
        no_penalties=True,
        prompt_token_ids=None,
        frequency_penalties=torch.zeros(1),
        presence_penalties=torch.zeros(1),
        repetition_penalties=torch.ones(1),
        output_token_ids=[[]],
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors([processor]),
    )


def test_a_stop_right_after_the_drafts_is_forbidden_although_they_reach_min_tokens():
    forward = rejection_sampler.RejectionSampler.forward
    sampler = rejection_sampler.RejectionSampler(Sampler())
    drafts = SpecDecodeMetadata.make_dummy([[WORD, WORD]], CPU)
    drafts.target_logits_indices = torch.tensor([0, 1])
    drafts.bonus_logits_indices = torch.tensor([2])

    def tokens(min_tokens):
        logits = torch.tensor([[0.0, 1.0], [0.0, 1.0], [1.0, 0.0]])  # WORD, WORD, STOP
        output = forward(sampler, drafts, None, logits, greedy_sampling(min_tokens))
        return output.sampled_token_ids.tolist()

    assert tokens(min_tokens=0) == [[WORD, WORD, STOP]]
    assert tokens(min_tokens=2) == [[WORD, WORD, WORD]]
