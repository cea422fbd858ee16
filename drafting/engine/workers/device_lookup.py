"""Puts the lookup kernel behind a V2 runner's speculator. Nothing here waits for the device."""

from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.utils.torch_utils import async_tensor_h2d

from drafting.engine.device_messages import Orders
from drafting.engine.kernels.lookup import TABLES, choose_drafts, constants
from drafting.engine.patches.apply import override
from drafting.engine.sourcing import Sourcing
from drafting.engine.workers.step_notes import add_note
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

    def pad(self, slots: Any, orders: Orders, drafted: Any) -> Any:
        """The drafter's tokens alone, without the kernel."""
        drafted, slots = drafted[:, : orders.passes], slots[: len(drafted)].long()
        beyond = np.arange(drafted.shape[1]) >= orders.rows[:, MAX_K, None]
        drafted = drafted.masked_fill(self._upload(beyond), NO_TOKEN)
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
        states, mine = self._runner.req_states, self._in_order_of(batch.req_ids, passes)
        if self._works:
            try:
                texts = states.all_token_ids.gpu, states.total_len.gpu
                return self._mirror.choose(*texts, batch.idx_mapping, mine, drafted)
            except Exception:
                if self._sourcing.config.parallel_config.world_size > 1:
                    raise  # ranks that verified different drafts would give wrong tokens
                logger.exception("The lookup kernel failed, so only the drafter drafts")
                self._works = False
        return self._mirror.pad(batch.idx_mapping, mine, drafted)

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
        add_note(output, "notes", notes.numpy)
        return output
