"""Puts the lookup kernel behind a V2 runner's speculator. Nothing here waits for the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.utils.torch_utils import async_tensor_h2d

from drafting.engine.device_messages import NotedOutput, Orders
from drafting.engine.kernels.lookup import TABLES, choose_drafts, constants
from drafting.engine.patches.apply import override
from drafting.engine.sourcing import Sourcing
from drafting.sources import DRAFTER, NO_TOKEN
from drafting.sources.chances import PRIOR
from drafting.sources.copies import FIELDS, MAX_K
from drafting.sources.lookup import Shape
from drafting.sources.store import Parts

logger = init_logger("vllm.paceline")


class Mirror:
    """A device's copy of the store, and the kernel that reads it."""

    def __init__(self, shape: Shape, k: int, filler: int, device: Any) -> None:
        self._constants: dict[str, int] = constants(shape, k, filler)  # type: ignore[no-untyped-call]
        self._device, self._filler = device, filler
        self.memory = torch.zeros(sum(shape.sizes.parts), dtype=torch.int32, device=device)
        self._parts = Parts.of(self.memory, shape.sizes, torch.int64)
        self._tables = self._upload(TABLES)
        self._out = torch.zeros(shape.requests, shape.width, dtype=torch.int64, device=device)
        self.notes = torch.zeros(shape.requests, 2 + k, dtype=torch.int32, device=device)

    def _upload(self, array: Any) -> Any:
        return async_tensor_h2d(array, device=self._device)

    def follow(self, changes: Any) -> None:
        if changes.size:
            places, values = self._upload(changes)
            self.memory.index_copy_(0, places.long(), values)

    def choose(self, texts: Any, lengths: Any, slots: Any, orders: Orders, drafted: Any) -> Any:
        """`orders.rows` and the drafter's tokens are in the order of `slots`."""
        out, passes = self._out[: len(orders.rows)], min(orders.passes, drafted.shape[1])
        requests = texts, lengths, slots, self._upload(orders.rows), drafted, drafted.stride(0)
        known = *self._parts, self._upload(orders.chances), self._tables
        choose_drafts[(len(out),)](
            out, self.notes, *requests, *known, orders.copy_tokens, passes, **self._constants
        )
        return out

    def pad(self, slots: Any, drafted: Any, passes: int) -> Any:
        """The drafter's tokens alone, without the kernel."""
        drafted, slots = drafted[:, :passes], slots[: len(drafted)].long()
        out = self._out[: len(drafted)].fill_(self._filler)
        out[:, : drafted.shape[1]] = drafted.masked_fill(drafted < 0, self._filler)
        notes = torch.full_like(self.notes[: len(drafted)], NO_TOKEN)
        notes[:, 0], notes[:, 1] = DRAFTER, (drafted >= 0).sum(dim=1)
        notes[:, 2 : 2 + drafted.shape[1]] = drafted
        self.notes[slots] = notes
        return out


class DeviceLookup:
    def __init__(self, runner: Any, sourcing: Sourcing) -> None:
        self._runner, self._sourcing = runner, sourcing
        self._k = sourcing.max_k
        self._mirror = Mirror(sourcing.shape, self._k, sourcing.filler, runner.device)
        self._orders: Orders | None = None
        self._works = True
        self._propose, self._sample = runner.speculator.propose, runner.sample_tokens
        override(runner.speculator, "propose", lambda _: self.propose)
        override(runner, "sample_tokens", lambda _: self.sample_tokens)
        speculation = sourcing.config.speculative_config
        by_token = speculation.method in ("draft_model", "eagle3", "mtp")
        if by_token and not speculation.parallel_drafting and sourcing.width > self._k:
            self._read_wide_steps(runner.speculator)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def take_orders(self, scheduled: Any) -> None:
        self._orders = getattr(scheduled, "paceline", None)  # vLLM's warm-up has none
        if self._orders:
            self._mirror.follow(self._orders.changes)

    def propose(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        orders, most = self._orders, kwargs.get("num_speculative_tokens")
        passes = min(orders.passes if orders else self._k, self._k if most is None else most)
        if most is not None:
            kwargs["num_speculative_tokens"] = passes
        drafted = self._propose(batch, *args, **kwargs)
        if kwargs.get("dummy_run"):
            return drafted
        if self._works:
            try:
                states = self._runner.req_states
                texts = states.all_token_ids.gpu, states.total_len.gpu
                mine = self._in_order_of(batch.req_ids, passes)
                return self._mirror.choose(*texts, batch.idx_mapping, mine, drafted)
            except Exception:
                logger.exception("The lookup kernel failed, so only the drafter drafts")
                self._works = False
        return self._mirror.pad(batch.idx_mapping, drafted, passes)

    def _in_order_of(self, names: list[str], passes: int) -> Orders:
        orders = self._orders or Orders(None, PRIOR, [], np.zeros((0, FIELDS), np.int64), 0, 0)
        unknown = self._k * (np.arange(FIELDS) == MAX_K)
        places = {name: place for place, name in enumerate(orders.names)}
        rows = np.vstack([orders.rows, unknown])[[places.get(name, -1) for name in names]]
        return Orders(None, orders.chances, names, rows, orders.copy_tokens, passes)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """The notes go ahead of the tokens, whose copy to the host waits for all before it."""
        if not (state := self._runner.execute_model_state) or not self._orders:
            return self._sample(*args, **kwargs)
        notes = self._mirror.notes[state.input_batch.idx_mapping].to("cpu", non_blocking=True)
        output = self._sample(*args, **kwargs)
        override(output, "get_output", lambda get: lambda: NotedOutput.of(get(), notes.numpy()))
        return output

    def _read_wide_steps(self, speculator: Any) -> None:
        """A drafter's first pass reads all that the target verified, and needs graphs as wide."""
        narrow, wide = speculator.vllm_config, self._sourcing.wide_config
        plan_graphs, set_attention = speculator.init_cudagraph_manager, speculator.set_attn

        @contextmanager
        def widened(steps: int) -> Iterator[None]:
            speculator.vllm_config, speculator.num_speculative_steps = wide, steps
            try:
                yield
            finally:
                speculator.vllm_config, speculator.num_speculative_steps = narrow, self._k

        def plan_both(*args: Any) -> None:
            with widened(self._sourcing.width):
                plan_graphs(*args)
            first_pass = getattr(speculator, "prefill_cudagraph_manager", None)
            plan_graphs(*args)
            if first_pass:  # not every drafter has graphs
                speculator.prefill_cudagraph_manager = first_pass

        override(speculator, "init_cudagraph_manager", lambda _: plan_both)
        override(speculator, "set_attn", lambda _: widened(self._k)(set_attention))
