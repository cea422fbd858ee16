"""Lets a V2 runner verify drafts that are longer than its drafter's. The runner gets a config with
the longest draft as its K, and the speculator keeps the real one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from drafting.engine.graphs.sizes import PLAIN_TOKENS
from drafting.engine.patches.apply import Patch, override
from drafting.engine.sourcing import Sourcing
from drafting.engine.versions import SUPPORTED


def _warming_up_fewer(warm_up: Any) -> Any:
    """vLLM would try a full batch at the full width, which no step has and memory may lack."""

    def warm_up_fewer(runner: Any, *args: Any, **kwargs: Any) -> Any:
        whole, fewer = runner.scheduler_config, copy.copy(runner.scheduler_config)
        sourcing = Sourcing.of(runner.vllm_config)
        assert sourcing
        tokens = max(PLAIN_TOKENS, whole.max_num_seqs * (sourcing.max_k + 1))
        fewer.max_num_seqs = min(whole.max_num_seqs, tokens // (sourcing.width + 1))
        runner.scheduler_config = fewer
        try:
            return warm_up(runner, *args, **kwargs)
        finally:
            runner.scheduler_config = whole

    return warm_up_fewer


WARM_UP = Patch("vllm.v1.worker.gpu.warmup:_warmup_kernels", SUPPORTED, _warming_up_fewer)


@contextmanager
def widening(sourcing: Sourcing) -> Iterator[None]:
    """Create the runner in this block, from `sourcing.wide_config`."""
    WARM_UP.apply()
    if sourcing.is_separate:  # it has no drafter
        yield
        return
    target = "vllm.v1.worker.gpu.model_runner:init_speculator"
    with Patch(target, SUPPORTED, lambda create: partial(_speculator, create, sourcing)).applied():
        yield


def _speculator(create: Any, sourcing: Sourcing, _wide: Any, *args: Any) -> Any:
    speculator, method = create(sourcing.config, *args), sourcing.config.speculative_config
    if method.method in ("draft_model", "eagle3", "mtp") and not method.parallel_drafting:
        read_wide_steps(speculator, sourcing)
    return speculator


def read_wide_steps(speculator: Any, sourcing: Sourcing) -> None:
    """A drafter's first pass reads all that the target verified, and needs graphs as wide."""
    plan_graphs, set_attention = speculator.init_cudagraph_manager, speculator.set_attn

    @contextmanager
    def widened(steps: int) -> Iterator[None]:
        narrow = speculator.vllm_config, speculator.num_speculative_steps
        speculator.vllm_config, speculator.num_speculative_steps = sourcing.wide_config, steps
        try:
            yield
        finally:
            speculator.vllm_config, speculator.num_speculative_steps = narrow

    def plan_both(*args: Any) -> None:
        with widened(sourcing.width):
            plan_graphs(*args)
        first_pass = getattr(speculator, "prefill_cudagraph_manager", None)
        plan_graphs(*args)
        if first_pass:  # not every drafter has graphs
            speculator.prefill_cudagraph_manager = first_pass

    override(speculator, "init_cudagraph_manager", lambda _: plan_both)
    override(speculator, "set_attn", lambda _: widened(sourcing.max_k)(set_attention))
