"""Runs a V2 runner's drafter over tokens that it skipped, to fill its KV cache."""

import pkgutil
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from drafting.engine.pause.layout import PassLayout, keeps_every_block
from drafting.engine.pause.spans import Span, chunks
from drafting.engine.versions import release


def why_it_cannot_catch_up(runner: Any) -> str | None:
    config = runner.vllm_config
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "under context parallelism no rank has a whole request"
    if config.kv_transfer_config:
        return "a KV connector would carry off blocks that it has not written"
    if not all(map(_keeps_every_block, _cache_groups(runner)[1])):
        return "its old blocks go to other requests, as under a sliding window"
    return None


def _cache_groups(runner: Any) -> tuple[list[Any], list[Any]]:
    """As the engine will form them: all, and those that have a layer of the drafter."""
    layers = getattr(runner, release().cache_layers)()
    planning = pkgutil.resolve_name(release().cache_planning)
    groups = planning.get_kv_cache_groups(runner.vllm_config, layers)
    own = runner.speculator.draft_attn_layer_names
    return groups, [group for group in groups if own.intersection(group.layer_names)]


def _keeps_every_block(group: Any) -> bool:
    if release().names_cache_managers:
        return group.manager_cls is FullAttentionManager
    return keeps_every_block(group.kv_cache_spec)


class Replay:
    def __init__(self, runner: Any) -> None:
        self._runner, self._speculator = runner, runner.speculator
        self._from_tokens = isinstance(self._speculator, StandaloneARSpeculator)
        width = 0 if self._from_tokens else self._speculator.hidden_size
        # All ranks have the same hidden states, so each keeps a part of them.
        ranks = get_tp_group()
        parts = 1 if width % ranks.world_size else ranks.world_size
        self._width = width // parts
        self._first_column = self._width * (ranks.rank_in_group % parts)
        self._gather = ranks.all_gather if parts > 1 else lambda whole: whole

    def share_of_memory(self) -> float:
        """Of hidden states for every slot, beside the KV cache."""
        groups, (own, *_) = _cache_groups(self._runner)
        planning = pkgutil.resolve_name(release().cache_planning)
        cached = planning._pool_bytes_per_block(self._runner.vllm_config, groups)
        slots = (own if release().names_cache_managers else own.kv_cache_spec).block_size
        kept = slots * self._width * self._speculator.dtype.itemsize
        return float(kept / (kept + cached))

    def new_store(self, *shape: int) -> Any:
        speculator = self._speculator
        return torch.zeros(*shape, self._width, dtype=speculator.dtype, device=speculator.device)

    def to_keep(self, last_hidden_states: Any, inner_hidden_states: Any) -> Any:
        """EAGLE-3's three vectors a token are kept as the one that it makes of them."""
        rows = last_hidden_states
        if inner_hidden_states:
            rows = self._speculator.model.combine_hidden_states(torch.cat(inner_hidden_states, -1))
        return rows[:, self._first_column : self._first_column + self._width]

    def run(self, batch: Any, spans: list[Span], kept: Any, group: int) -> None:
        """`kept` has a row for each slot of that group of the KV cache."""
        budget = self._speculator.max_num_tokens
        # With this much room for each span, a pass has no more of them than a step has requests.
        for chunk in chunks(spans, budget, budget // (self._speculator.max_num_reqs + 1)):
            # Some attention backends expect their shortest queries first.
            self._pass(batch, sorted(chunk, key=lambda span: span.end - span.start), kept, group)

    def _pass(self, batch: Any, spans: list[Span], kept: Any, group: int) -> None:
        """It leaves the runner's buffers alone, since the step's own pass is still to read them."""
        speculator, tables, device = (
            self._speculator,
            self._runner.block_tables,
            self._runner.device,
        )
        laid = PassLayout(spans)
        ends, lengths, positions = laid.ends, laid.lengths, laid.positions.to(device)
        count, requests = len(positions), batch.idx_mapping[laid.rows.to(device)]
        query_start_loc = laid.offsets.to(device)
        slots = torch.empty_strided(
            *(tables.slot_mappings.shape, tables.slot_mappings.stride()),
            dtype=torch.int64,
            device=device,
        )
        slots = tables.compute_slot_mappings(requests, query_start_loc, positions, count, out=slots)
        metadata = build_attn_metadata(
            attn_groups=speculator.attn_groups,
            num_reqs=len(spans),
            num_tokens=count,
            query_start_loc_gpu=query_start_loc,
            query_start_loc_cpu=laid.offsets,
            max_query_len=int(lengths.max()),
            seq_lens=ends.to(device),
            max_seq_len=int(ends.max()),
            block_tables=[table.gpu[requests] for table in tables.block_tables],
            slot_mappings=slots,
            kv_cache_config=speculator.kv_cache_config,
            seq_lens_cpu_upper_bound=ends,
            positions=positions,
            is_prefilling=lengths > 1,
        )
        attention = metadata, build_slot_mappings_by_layer(slots, speculator.kv_cache_config), None
        texts = self._runner.req_states.all_token_ids.gpu
        owners = requests.repeat_interleave(lengths.to(device), output_size=count)
        if self._from_tokens:
            speculator._run_model(texts[owners, positions], positions, *attention)
            return
        # These drafters read each hidden state with the token that follows it.
        speculator.input_buffers.input_ids[:count] = texts[owners, positions + 1]
        speculator.input_buffers.positions[:count] = positions
        speculator.hidden_states[:count] = self._gather(kept[slots[group]])
        speculator.last_token_indices.zero_()  # some MTP models read it
        speculator._prepare_eplb_forward(count)
        speculator._run_model(count, *attention)
