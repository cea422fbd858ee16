"""The faults that Paceline patches on a CPU are still there. If a test fails, its patch can go."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessors, MinTokensLogitsProcessor
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

CPU = torch.device("cpu")
STOP, WORD = 0, 1


def unpatched(function, library=vllm):
    """Goes by the code's file, since `functools.wraps` copies the module's name."""
    source = Path(function.__code__.co_filename)
    assert source.is_relative_to(Path(library.__file__).parent), f"{source} has patched this"
    return function


@pytest.fixture(scope="module", autouse=True)
def _cpu_kernels():
    """What vLLM's worker does as it starts."""
    current_platform.import_kernels()
    current_platform.register_triton_kernel_overrides()


@pytest.fixture
def _unwritten_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.usefixtures("_unwritten_memory_is_nan")
def test_the_temperatures_of_drafts_are_left_unwritten():
    expand = unpatched(rejection_sampler.expand_batch_to_tokens)
    ends = torch.tensor([2, 3], dtype=torch.int32)
    assert expand(torch.tensor([7, 9]), ends, 3).tolist() == [7, 7, 9]  # int64 alone works
    assert expand(torch.tensor([0.7, 0.9]), ends, 3).isnan().all()


def test_top_k_raises_in_a_step_without_drafts():
    top_k_top_p = unpatched(rejection_sampler.apply_top_k_top_p)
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
    forward = unpatched(rejection_sampler.RejectionSampler.forward)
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


@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x: torch.Tensor):
        return x @ x.T  # a library call, so there is no C++ to compile


def test_a_compiled_model_cannot_be_loaded_again(monkeypatch, tmp_path):
    unpatched(torch.compiler.load_compiled_function, torch)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    config, x = VllmConfig(), torch.ones(3, 4)
    with set_current_vllm_config(config), torch.inference_mode():
        Model()(x)
        monkeypatch.setenv("VLLM_FORCE_AOT_LOAD", "1")  # raise, instead of compiling again
        with pytest.raises(AttributeError, match="finalize_loading"):
            Model()(x)


SET_TITLE = """
import os, sys
os.environ[sys.argv[1]] = "rewritten"
import setproctitle
setproctitle.setproctitle("titled")
print(open("/proc/self/cmdline").read())
"""


@pytest.mark.parametrize(("rewritten", "titled"), [("FIRST", False), ("SECOND", True)])
def test_setproctitle_does_nothing_once_the_first_variable_is_rewritten(rewritten, titled):
    environ = {"FIRST": "1", "SECOND": "2"} | dict(os.environ)
    command = [sys.executable, "-c", SET_TITLE, rewritten]
    assert subprocess.check_output(command, env=environ, text=True).startswith("titled") == titled
