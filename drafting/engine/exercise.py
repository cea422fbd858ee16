"""Runs the canned prompts, by which a rollout measures a release on the same work as the last."""

import asyncio
from typing import Any

from vllm import SamplingParams

from drafting.engine.patches.apply import override
from drafting.engine.scheduling.canned import canned_id, is_canned
from drafting.engine.self_test import prompt_tokens, prompts_at_once

_TOKENS, _ROUNDS = 48, 8


async def exercise(client: Any, k: int, amid_traffic: bool) -> None:
    """Unless there is traffic. `amid_traffic`, unless users may need their places."""
    config, users = client.vllm_config, client.output_processor.get_num_unfinished_requests()
    texts, limits = prompts_at_once(config), config.scheduler_config
    room = min(limits.max_num_seqs, limits.max_num_queued_reqs or limits.max_num_seqs) - len(texts)
    if users and not (amid_traffic and 2 * users <= room):
        return

    async def answer(prompt: list[int]) -> None:
        left = config.model_config.max_model_len - len(prompt)
        params = SamplingParams(
            temperature=0,
            ignore_eos=True,
            max_tokens=min(max(_TOKENS, _ROUNDS * (k + 1)), left),
            skip_reading_prefix_cache=True,  # so that they count for nothing in its hit rate
        )
        async for _ in client.generate({"prompt_token_ids": prompt}, params, canned_id(k)):
            pass

    async with asyncio.TaskGroup() as group:
        for text in texts:
            group.create_task(answer(prompt_tokens(client, text)))


def keep_out_of_metrics(client: Any) -> None:
    """vLLM's counts of requests and tokens, and its latencies, are then of users alone."""

    def unless_canned(update: Any) -> Any:
        return lambda state, *rest: None if is_canned(state.request_id) else update(state, *rest)

    for name in ("_update_stats_from_output", "_update_stats_from_finished"):
        override(client.output_processor, name, unless_canned)
