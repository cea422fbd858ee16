"""Rewinds requests in vLLM's model runners, which otherwise only ever append to one."""

from array import array
from typing import Any, NamedTuple

import torch
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace


class Rewind(NamedTuple):
    name: str
    kept_tokens: int
    tokens: list[int]
    """They follow the kept ones, as do the blocks."""
    kept_blocks: int
    blocks: list[int]
    computed_tokens: int


@torch.inference_mode()  # type: ignore[untyped-decorator]
def rewind_in_runner(worker: Any, rewinds: list[Rewind], copies: list[tuple[int, int]]) -> None:
    runner = worker.model_runner
    copy_kv_cache_blocks_inplace(runner.kv_caches, runner.kv_cache_config.num_blocks, copies)
    (_on_v2 if hasattr(runner, "req_states") else _on_v1)(runner, rewinds)


def _on_v1(runner: Any, rewinds: list[Rewind]) -> None:
    """V1 fills a request's row anew whenever it joins the batch. From a list that is a loop over
    Python's integers, and from an array one `memcpy`."""
    for rewind in rewinds:
        runner.input_batch.remove_request(rewind.name)
        state = runner.requests[rewind.name]
        tokens, blocks = _as_array(state.prompt_token_ids), _as_array(state.block_ids[0])
        tokens.extend(state.output_token_ids)
        tokens[rewind.kept_tokens :] = array("i", rewind.tokens)
        blocks[rewind.kept_blocks :] = array("i", rewind.blocks)
        state.prompt_token_ids, state.num_prompt_tokens = tokens, len(tokens)
        state.output_token_ids, state.block_ids = [], (blocks,)


def _as_array(numbers: Any) -> "array[int]":
    return numbers if isinstance(numbers, array) else array("i", numbers)


def _on_v2(runner: Any, rewinds: list[Rewind]) -> None:
    """V2 keeps a request's row on the device, whether or not it is in the batch."""
    states, tables = runner.req_states, runner.block_tables
    for rewind in rewinds:
        row, length = states.req_id_to_index[rewind.name], rewind.kept_tokens + len(rewind.tokens)
        states.all_token_ids.stage_write(row, rewind.kept_tokens, rewind.tokens)
        states.prompt_len.np[row] = states.prefill_len.np[row] = length
        states.total_len.stage_write_elem(row, length)
        states.num_computed_tokens.stage_write_elem(row, rewind.computed_tokens)
        tables.num_blocks.np[0, row] = rewind.kept_blocks
        tables.append_block_ids(row, (rewind.blocks,), overwrite=False)
    # Now, since the step may give one of these rows to another request, and staged writes race.
    states.apply_staged_writes()
    tables.apply_staged_writes()
