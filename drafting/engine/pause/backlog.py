"""Which tokens the target has computed on a V2 runner, and its drafter has not.

Only the device knows where a request stands, since the host learns of rejections a step late. So
the device has a flag for each slot, and the host knows which blocks may have one set. It waits for
the device only in a step that has such a block.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from drafting.engine.patches.apply import override
from drafting.engine.pause.replay import Replay
from drafting.engine.pause.spans import Span


class Backlog:
    def __init__(self, runner: Any, replay: Replay) -> None:
        self._runner, self._replay, self._tables = runner, replay, runner.block_tables
        groups = runner.speculator.attn_groups
        self._group = next(index for index, own in enumerate(groups) if own)
        self._size = self._tables.block_sizes[self._group]
        blocks = runner.kv_cache_config.num_blocks + 1  # padding has slot -1
        self._unread = torch.zeros(blocks, self._size, dtype=torch.bool, device=runner.device)
        self._kept = replay.new_store(blocks, self._size)  # [block, offset, this rank's columns]
        self._suspect = np.zeros(blocks, dtype=bool)
        self._blocks: list[list[int]] = [[] for _ in range(runner.max_num_reqs)]
        self._behind = np.zeros(runner.max_num_reqs, dtype=bool)
        self._append = self._tables.append_block_ids
        override(self._tables, "append_block_ids", lambda _: self._follow_blocks)

    def _follow_blocks(self, request: int, groups: Sequence[list[int]], overwrite: bool) -> None:
        self._append(request, groups, overwrite)
        fresh = groups[self._group]
        if overwrite:  # a request begins, or resumes after preemption
            cached = -(-self._runner.req_states.num_computed_tokens_np[request] // self._size)
            self._blocks[request], fresh = list(fresh[:cached]), fresh[cached:]
            self._behind[request] = self._suspect[self._blocks[request]].any()
            self._suspect[self._blocks[request][-1:]] |= self._behind[request]  # it may write there
        self._blocks[request] += fresh
        self._suspect[fresh] = self._behind[request]

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """vLLM copies a cached block of which a request shares only a part."""
        sources, copied = pairs = np.array(copies).T.copy()
        self._suspect[copied] = self._suspect[sources]
        sources, copied = self._upload(pairs)
        for notes in (self._unread, self._kept):
            notes[copied] = notes[sources]

    def skip(self, batch: Any, last_hidden_states: Any, inner_hidden_states: Any) -> None:
        slots = self._flag(batch, unread=True)
        if self._kept.numel():
            rows = self._replay.to_keep(last_hidden_states, inner_hidden_states)
            self._kept.flatten(0, 1)[slots] = rows[: len(slots)]
        requests = batch.idx_mapping_np
        for request in requests[~self._behind[requests]]:
            self._suspect[self._blocks[request]] = True
        self._behind[requests] = True

    def catch_up(self, batch: Any) -> None:
        """Give the drafter all that it missed of this batch's requests. The step's own tokens it
        is about to read anyway."""
        self._flag(batch, unread=False)
        requests = batch.idx_mapping_np
        if len(rows := np.flatnonzero(self._behind[requests])):
            self._behind[requests] = False
            spans = list(self._take_gaps(batch, rows))
            self._replay.run(batch, spans, self._kept.flatten(0, 1), self._group)

    def _flag(self, batch: Any, unread: bool) -> Any:
        slots = self._tables.slot_mappings[self._group, : batch.num_tokens]
        self._unread.view(-1).index_fill_(0, slots, unread)
        return slots

    def _take_gaps(self, batch: Any, rows: Any) -> Iterator[Span]:
        """A prefix that several requests share falls to the first of them."""
        held = [self._blocks[request] for request in batch.idx_mapping_np[rows]]
        blocks: Any = np.unique(np.concatenate(held))
        on_device = self._upload(blocks)
        unread, lengths = self._unread[on_device].cpu().numpy(), batch.seq_lens.tolist()
        self._unread.index_fill_(0, on_device, False)
        self._suspect[blocks] = False
        for row, own in zip(rows.tolist(), held, strict=True):
            places = np.searchsorted(blocks, own)
            flags, unread[places] = unread[places].ravel()[: lengths[row]], False
            edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
            yield from (Span(row, *run) for run in zip(edges[::2], edges[1::2], strict=True))

    def _upload(self, array: Any) -> Any:
        return async_tensor_h2d(array, device=self._runner.device)
