"""What only GPUs run, as far as it runs without one: the async scheduler."""

from collections import deque

import numpy as np
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.logging_utils import dump_input
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine import core
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from drafting import Plan
from drafting.engine.arguments import Arguments
from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.engine.device_messages import NotedOutput
from drafting.engine.options import paceline_options
from drafting.engine.scheduling.factory import create_scheduler
from drafting.engine.scheduling.recorder import DeviceSeconds
from drafting.engine.sourcing import Sourcing
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.versions import release, vllm_release
from drafting.prices import Prices
from drafting.sources.history import LONGEST_ANSWER, Answer
from serve.config import Config
from tests.tiny import args_for


def gpu_config(models, pair="eagle3", max_k=4, **engine_args):
    """vLLM's config from the options that a GPU would get."""
    args = args_for(models, pair, max_k=max_k, enable_prefix_caching=False, **engine_args)
    args["target"]["accelerator"] = "MI355X"
    spec = Config.model_validate(args).engine_spec()
    parsed = Arguments().parse(paceline_options(spec))
    with INSPECT_MODELS_HERE.applied():
        return spec, parsed, EngineArgs.from_cli_args(parsed).create_engine_config()


@pytest.fixture(autouse=True)
def _on_v2(monkeypatch):
    """vLLM 0.32 would choose its V1 runner for this CPU."""
    monkeypatch.setattr(Sourcing, "on_v2", True)


def test_a_failed_step_is_logged_without_its_drafts(models, monkeypatch):
    pipeline, logged = Pipeline(models, [2]), []
    pipeline.add("1")
    pipeline.run(2)
    scheduled = pipeline.queue[0]
    scheduled.scheduled_spec_decode_tokens["1"] = [987654]
    scheduled.paceline.changes[:] = 987654
    monkeypatch.setattr(dump_input.logger, "error", lambda *words: logged.append(str(words)))
    core.dump_engine_exception(pipeline.scheduler.vllm_config, scheduled, None)
    assert "num_scheduled_tokens" in "".join(logged)
    assert "987654" not in "".join(logged)
    dump_input.dump_engine_exception(pipeline.scheduler.vllm_config, scheduled, None)
    assert "987654" in "".join(logged)  # so vLLM still needs the patch


def test_an_idle_device_is_not_sent_its_peers_history_all_at_once(models):
    pipeline = Pipeline(models, [2])
    for n in range(50):
        pipeline.scheduler.share([Answer(1, np.full(LONGEST_ANSWER, n, np.int32).tobytes())])
    pipeline.add("1")
    assert LONGEST_ANSWER < pipeline.scheduler.schedule().paceline.changes.shape[1] < 50_000


class Script(Plan):
    def choose(self, batch_size):
        return self.ks.popleft() if len(self.ks) > 1 else self.ks[0]


def one_layer(config):
    shape = {"block_size": 128, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if vllm_release() == "0.32.0":
        managers.register_all_kvcache_specs(config)
        return kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))
    full = kv.ManagerConfig(managers.FullAttentionManager, managers.FullAttentionManager.Params())
    return kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, full, 128)


class Pipeline:
    """vLLM's async loop, two steps deep, around a GPU whose outputs and times follow a formula.

    A step's result is ready once it is verified. The drafting for the next step follows it.
    """

    def __init__(self, models, ks):
        config = gpu_config(models)[2]
        config.scheduler_config.async_scheduling = True
        config.cache_config.num_gpu_blocks = 100
        self.scheduler = create_scheduler(
            vllm_config=config,
            kv_cache_config=kv.KVCacheConfig(100, [], [one_layer(config)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=128,
        )
        self.now, self.drafting, self.queue, self.cut = 0.0, 0.0, deque(), {}
        self.scheduler.recorder._clock = lambda: self.now
        self.plan = Script.fixed(0)
        self.plan.ks = deque(ks)
        self.scheduler.exchange(self.plan)

    @staticmethod
    def round_seconds(k):
        return 10 + k + 100 * k

    def add(self, name, max_tokens=500):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        self.scheduler.add_request(Request(name, [1] * 20, params, None))

    def run(self, results):
        for _ in range(results):
            while len(self.queue) < 2 and self.scheduler.has_requests():
                self.queue.append(self.scheduler.schedule())
            if self.queue:
                self.finish(self.queue.popleft())
        return self.scheduler.exchange(None)

    def finish(self, scheduled):
        names, drafts = list(scheduled.num_scheduled_tokens), scheduled.scheduled_spec_decode_tokens
        # A request's name is the most that it accepts.
        sampled = [[7] * (1 + min(int(name), len(drafts.get(name, ())))) for name in names]
        began, drafting = self.now, self.drafting
        if names:
            prompts = 1000 * len(scheduled.scheduled_new_reqs)
            self.now += self.drafting + 10 + max(map(len, drafts.values()), default=0) + prompts
            self.drafting = 100 * scheduled.num_spec_tokens_to_schedule + prompts
        result = ModelRunnerOutput(
            req_ids=names, sampled_token_ids=sampled, **self.extra(scheduled)
        )
        result = NotedOutput.of(result)
        result.seconds = DeviceSeconds(self.now - began, self.now - began - drafting)
        self.scheduler.update_from_output(scheduled, result)

    def extra(self, scheduled):
        """What each release wants beside the tokens, when `self.cut` drafts were not verified."""
        names, drafts = list(scheduled.num_scheduled_tokens), scheduled.scheduled_spec_decode_tokens
        if not release().counts_verified_drafts:
            scheduled.num_invalid_spec_tokens = self.cut
            return {"req_id_to_index": {name: n for n, name in enumerate(names)}}
        drafted = [len(drafts.get(name, ())) for name in names]
        verified = [n - self.cut.get(name, 0) for name, n in zip(names, drafted, strict=True)]
        return {"num_drafted_tokens_per_req": drafted, "num_verified_tokens_per_req": verified}


def test_async_steps_get_their_own_k_acceptance_and_time(models):
    ks = [3, 3, 3, 0, 0, 0, 4, 1, 1, 1, 2, 2, 2]
    pipeline = Pipeline(models, ks)
    assert isinstance(pipeline.scheduler, AsyncScheduler)
    pipeline.add("1")
    pipeline.add("9")
    prefill, *steps = pipeline.run(len(ks))
    assert (prefill.prefill_tokens, prefill.timed) == (40, False)
    assert [step.k for step in steps] == ks[:-1]  # drafted in one step, verified in the next
    for step in steps:
        assert list(step.accepted) == [min(1, step.k), step.k]
        assert list(step.drafted) == [step.k] * 2
    timed = [(step.k, step.seconds) for step in steps if step.timed]
    assert timed == [(k, pipeline.round_seconds(k)) for k in (3, 3, 0, 0, 1, 1, 2)]


def test_async_prefill_and_idleness_reach_no_timed_step(models):
    pipeline = Pipeline(models, [2])
    pipeline.add("1", max_tokens=12)
    steps = pipeline.run(3)
    pipeline.add("2", max_tokens=12)
    steps += pipeline.run(20)
    assert not pipeline.scheduler.has_requests()
    pipeline.now += 1e6
    pipeline.add("0", max_tokens=6)
    steps += pipeline.run(20)
    assert {step.seconds for step in steps if step.timed} == {pipeline.round_seconds(2)}
    assert max(step.seconds for step in steps) < 1e6


def test_a_request_aborted_in_flight_is_not_counted(models):
    pipeline = Pipeline(models, [2])
    pipeline.add("1")
    pipeline.add("2")
    pipeline.run(3)
    pipeline.scheduler.finish_requests("2", RequestStatus.FINISHED_ABORTED)
    assert [list(step.accepted) for step in pipeline.run(2)] == [[1], [1]]


def test_drafts_that_were_cut_are_not_counted(models):
    pipeline = Pipeline(models, [3])
    pipeline.add("1")
    pipeline.add("2")
    pipeline.run(3)
    pipeline.cut = {"1": 2}
    (step,) = pipeline.run(1)
    assert (step.k, list(step.drafted), list(step.accepted)) == (3, [1, 3], [1, 2])


@pytest.mark.parametrize(("token_price", "width"), [(0.01, 31), (100, 3)])
def test_a_batch_that_copies_is_widened_alike_as_far_as_that_pays(models, token_price, width):
    pipeline = Pipeline(models, [3])
    pipeline.plan.prices = Prices.flat(token_price, drafter_pass=0.1)
    pipeline.add("99")  # every token that it makes is a 7, and so is every copy
    pipeline.add("98")
    steps = pipeline.run(12)[1:]
    assert all(len(set(step.drafted)) == 1 for step in steps)
    assert max(step.drafted[0] for step in steps) == width
    assert min(step.mix.passes for step in steps) == 0


@pytest.mark.parametrize(
    ("pair", "engine_args", "width"),
    [
        ("lookup", {}, 4),
        ("eagle3", {"enable_lora": True}, 4),
        ("eagle3", {"max_model_len": 40}, 19),
    ],
)
def test_copies_are_no_longer_than_the_engine_allows(models, pair, engine_args, width):
    config = gpu_config(models, pair, max_num_seqs=16, **engine_args)[2]
    assert Sourcing.of(config).copy_tokens == width
    assert config.num_speculative_tokens == 4


def test_a_plans_batch_limit_holds_requests_back(models):
    pipeline = Pipeline(models, [2])
    pipeline.plan.max_batch_size = 2
    pipeline.scheduler.exchange(pipeline.plan)
    for name in "123":
        pipeline.add(name)
    assert len(pipeline.run(4)[-1].accepted) == 2
    pipeline.scheduler.exchange(Plan.fixed(2))
    assert len(pipeline.run(4)[-1].accepted) == 3


@pytest.mark.extended
def test_k_is_held_under_data_parallelism_and_for_hybrids_on_a_cpu(models):
    assert why_k_is_held(gpu_config(models)[2]) is None
    dense = why_k_is_held(gpu_config(models, data_parallel_size=2)[2])
    assert bool(dense) == release().holds_k_on_dense_ranks
    experts = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 4}
    sparse = gpu_config(models, "ngram", data_parallel_size=2, hf_overrides=experts)[2]
    assert "data-parallel" in why_k_is_held(sparse)
    assert "hybrid" in why_k_is_held(gpu_config(models, "hybrid", dtype="bfloat16")[2])
