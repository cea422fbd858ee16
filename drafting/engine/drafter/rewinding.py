"""Gives a request that vLLM already has another ending, in time that its context does not affect.

This is the scheduler's half, and `runner_state.py` the model runner's.
"""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from drafting.engine.drafter.runner_state import Rewind, rewind_in_runner


def why_not_rewindable(core: Any) -> str | None:
    config, managers = core.vllm_config, _managers(core)
    reasons = {
        "its cache keeps only the latest state of some layers": (
            [type(manager) for manager in managers] != [FullAttentionManager]
        ),
        "its positions are worked out from the whole prompt": config.model_config.uses_mrope,
        "prefix caching is off": not config.cache_config.enable_prefix_caching,
        "its steps overlap": core.batch_queue_size > 1,
        "it has a drafter of its own": config.speculative_config,
        "its cache is shared with other engines": config.kv_transfer_config,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _managers(core: Any) -> Any:
    return core.scheduler.kv_cache_manager.coordinator.single_type_managers


class Rewinder:
    """A request is rewound at most once between one `flush` and the next."""

    def __init__(self, core: Any) -> None:
        (self._manager,) = _managers(core)
        self._executor, self._pool = core.model_executor, self._manager.block_pool
        self._size: int = self._manager.block_size
        self._rewinds: list[Rewind] = []
        self._sources: dict[int, int] = {}
        """For each block that awaits a copy, the block to copy."""
        self._dropped: list[Any] = []
        """Freed only after the copies, which may read them."""

    def rewind(self, request: Any, same: int, ending: list[int], donor: Any, known: int) -> None:
        """Keep `same` tokens and add `ending`. `donor`, which may be the request itself, has
        computed the first `known` of the result."""
        kept = min(same, request.num_computed_tokens, known) // self._size
        added, computed = self._share_blocks(request, kept, donor, known)

        tokens = request._all_token_ids
        del tokens[same:], request.block_hashes[same // self._size :]
        tokens.extend(ending)
        request.update_block_hashes()
        # The whole text counts as the prompt, should the request be preempted.
        request._output_token_ids.clear()
        request.prompt_token_ids, request.num_prompt_tokens = tokens, len(tokens)
        request.num_computed_tokens = computed
        self._rewinds.append(Rewind(request.request_id, same, ending, kept, added, computed))

    def _share_blocks(
        self, request: Any, kept: int, donor: Any, known: int
    ) -> tuple[list[int], int]:
        """Full blocks are shared, and the last, partly filled one is copied. Returns the ids that
        follow the kept blocks, and how many tokens the request then has in the cache."""
        own, theirs = (self._manager.req_to_blocks[r.request_id] for r in (request, donor))
        full, part = divmod(known, self._size)
        added = theirs[kept:full]
        self._pool.touch(added)
        last = theirs[full] if part else None
        if last and donor is request and last.ref_cnt == 1 and last.block_hash is None:
            self._pool.touch([last])  # nobody else can read it, so it is written over
            added.append(last)
        elif last and self._pool.get_num_free_blocks():
            added += self._pool.get_new_blocks(1)
            self._sources[added[-1].block_id] = self._sources.get(last.block_id, last.block_id)
        else:
            known -= part
        self._dropped += reversed(own[kept:])
        own[kept:] = added
        self._manager.num_cached_block[request.request_id] = full
        return [block.block_id for block in added], known

    def flush(self) -> None:
        """Before a step is scheduled."""
        if self._rewinds:
            copies = [(source, block) for block, source in self._sources.items()]
            self._executor.collective_rpc(rewind_in_runner, args=(self._rewinds, copies))
            self._pool.free_blocks(self._dropped)
            self._rewinds, self._sources, self._dropped = [], {}, []
