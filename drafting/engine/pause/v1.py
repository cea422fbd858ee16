"""The pause on vLLM's V1 runner, on a CPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.spec_decode.dflash import DFlashProposer
from vllm.v1.spec_decode.draft_model import DraftModelProposer
from vllm.v1.spec_decode.eagle import EagleProposer
from vllm.v1.spec_decode.gemma4 import Gemma4Proposer

from drafting.engine.patches.apply import override
from drafting.engine.pause.layout import PassLayout, keeps_every_block
from drafting.engine.pause.spans import Span, chunks

logger = init_logger("vllm.paceline")


def pause_at_zero(runner: Any) -> None:
    """Call once the KV cache exists."""
    drafter = runner.drafter
    if runner.speculative_config.method == "ngram":
        override(drafter, "propose", _only_above_zero)
    elif type(drafter) is Gemma4Proposer:  # it reads the target's cache, and has none to keep
        Pause(runner, None)
    elif type(drafter) in (DraftModelProposer, EagleProposer, DFlashProposer):
        if _can_catch_up(runner):
            Pause(runner, Backlog(runner))
        else:
            logger.info("This drafter cannot catch up later, so it also runs at K=0")


def _only_above_zero(look_up: Any) -> Any:
    return lambda k, sampled, *args, **kwargs: (
        look_up(k, sampled, *args, **kwargs) if k else [[] for _ in sampled]
    )


def _can_catch_up(runner: Any) -> bool:
    drafter = runner.drafter
    if type(drafter) is DraftModelProposer and drafter.kv_cache_gid:
        return False  # vLLM gives it the first group's blocks, not its own
    spec = runner.kv_cache_config.kv_cache_groups[drafter.kv_cache_gid].kv_cache_spec
    return keeps_every_block(spec) and not runner.model_config.uses_mrope


class Pause:
    """Takes the place of the drafter's `propose`."""

    def __init__(self, runner: Any, backlog: "Backlog | None") -> None:
        self._backlog, self._fits = backlog, True
        self._propose, self._input_fits = runner.drafter.propose, runner._input_fits_in_drafter
        override(runner.drafter, "propose", lambda _: self.propose)
        override(runner, "_input_fits_in_drafter", lambda _: self._ask)

    def _ask(self, batch: Any) -> bool:
        """Past the drafter's context vLLM would verify a full draft of zeros, even at K=0."""
        self._fits = self._input_fits(batch)
        return batch is not None

    def propose(self, num_speculative_tokens: int, **step: Any) -> Any:
        batch = step["common_attn_metadata"]
        images, _ = step["mm_embed_inputs"] or ((), None)  # gone after this step
        works = self._fits and bool(num_speculative_tokens or len(images))
        if self._backlog:
            try:
                self._backlog.note(batch, step["target_hidden_states"], skipped=not works)
                if works:
                    self._backlog.catch_up(batch)
            except Exception:
                logger.exception("The drafter could not catch up, so its drafts may be poor")
        if works:
            return self._propose(num_speculative_tokens, **step)
        return torch.empty(batch.num_reqs, 0, dtype=torch.int64)


class Backlog:
    """The tokens that the target has computed and the drafter has not."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._drafter = runner, runner.drafter
        self._propose = runner.drafter.propose
        cache = runner.kv_cache_config
        group = cache.kv_cache_groups[runner.drafter.kv_cache_gid]
        self._skipped = np.zeros(cache.num_blocks * group.kv_cache_spec.block_size, dtype=bool)
        self._hidden_states: Any = None  # [slot, width], for a drafter that reads the target's

    def note(self, batch: Any, hidden_states: Any, skipped: bool) -> None:
        slots = batch.slot_mapping[: len(hidden_states)]
        self._skipped[slots.numpy()] = skipped
        if self._drafter.pass_hidden_states_to_model:
            if self._hidden_states is None:
                shape = (len(self._skipped), *hidden_states.shape[1:])
                self._hidden_states = hidden_states.new_zeros(shape)
            self._hidden_states[slots] = hidden_states

    def catch_up(self, batch: Any) -> None:
        """Give the drafter all that it missed of this batch's requests, as chunks of a prompt."""
        extra = self._drafter.net_num_new_slots_per_request
        for chunk in chunks(self._take_gaps(batch), self._drafter.max_num_tokens, extra):
            self._prefill(chunk, batch.block_table_tensor)

    def _take_gaps(self, batch: Any) -> Iterator[Span]:
        """A prefix that several requests share falls to the first of them."""
        computed = batch.seq_lens - batch.query_start_loc.diff()
        for row, end in enumerate(computed.tolist()):
            slots = self._slots(Span(row, 0, end), batch.block_table_tensor)
            if (skipped := self._skipped[slots]).any():
                self._skipped[slots] = False
                yield Span(row, int(skipped.argmax()), end)

    def _slots(self, span: Span, block_table: Any) -> Any:
        size = self._drafter.block_size
        blocks = block_table[span.row, : -(-span.end // size)].numpy()
        return (blocks[:, None] * size + np.arange(size)).ravel()[span.start : span.end]

    def _prefill(self, spans: list[Span], block_table: Any) -> None:
        tokens = self._runner.input_batch.token_ids_cpu_tensor  # [row, position]
        laid = PassLayout(spans)
        rows, ends, lengths, positions = laid.rows, laid.ends, laid.lengths, laid.positions
        slots = torch.from_numpy(np.concatenate([self._slots(s, block_table) for s in spans]))
        self._propose(
            num_speculative_tokens=0,
            target_token_ids=tokens[rows.repeat_interleave(lengths), positions],
            target_positions=positions,
            target_hidden_states=None if (kept := self._hidden_states) is None else kept[slots],
            next_token_ids=tokens[rows, ends],
            token_indices_to_sample=None,
            sampling_metadata=None,
            common_attn_metadata=CommonAttentionMetadata(
                query_start_loc=laid.offsets,
                query_start_loc_cpu=laid.offsets.clone(),
                seq_lens=ends,
                seq_lens_cpu_upper_bound=ends.clone(),
                num_reqs=len(spans),
                num_actual_tokens=len(positions),
                max_query_len=int(lengths.max()),
                max_seq_len=int(ends.max()),
                block_table_tensor=block_table[rows],
                slot_mapping=slots,
            ),
        )
