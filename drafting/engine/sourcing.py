"""Whether and where one engine chooses among draft sources, and how long its drafts may be."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from drafting.engine.graphs.options import k_table
from drafting.engine.graphs.plan import Graphs
from drafting.engine.graphs.sizes import COPY_WIDTHS, PLAIN_TOKENS
from drafting.engine.options import OUTSIDE_DRAFTS, SOURCES_KEY
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.versions import uses_v2_runner

if TYPE_CHECKING:
    from drafting.sources.lookup import Shape


@dataclass(frozen=True)
class Sourcing:
    """Its scheduler and its workers each work this out from vLLM's config."""

    config: Any
    max_k: int
    max_tokens: int
    """The longest copy that the user allows, or 0 for no lookups."""
    history: str
    has_drafter: bool

    @classmethod
    def of(cls, config: Any) -> "Sourcing | None":
        """None where vLLM's own drafts are verified as they are."""
        if not (settings := config.additional_config.get(SOURCES_KEY)):
            return None
        held = why_k_is_held(config)
        found = cls(config, **settings | ({"max_tokens": 0} if held else {}))
        if found.is_separate:
            return found
        usable = found.max_tokens if found.on_v2 else config.device_config.device_type == "cpu"
        return found if usable and not held else None

    @property
    def is_separate(self) -> bool:
        return OUTSIDE_DRAFTS in self.config.additional_config

    @property
    def on_v2(self) -> bool:
        return uses_v2_runner(self.config)

    @property
    def on_device(self) -> bool:
        """Whether a kernel chooses the drafts. Otherwise the scheduler does."""
        return self.on_v2 and not self.is_separate

    @cached_property
    def width(self) -> int:
        """The longest draft of any source."""
        config, k = self.config, self.max_k
        model = config.model_config
        # A hybrid model keeps a state for each draft position of every request. The kernels of MLA,
        # of LoRA and of chained MTP modules are sized or chosen by K.
        by_k = model.use_mla or config.lora_config or config.num_prefill_lookahead_tokens > 1
        if model.is_hybrid or model.is_attention_free or (self.on_v2 and by_k):
            return k
        fits = min(config.scheduler_config.max_num_batched_tokens, model.max_model_len) // 2 - 1
        return max(k, min(self.max_tokens, fits))

    @property
    def copy_tokens(self) -> int:
        return min(self.max_tokens, self.width)

    @cached_property
    def _graphs(self) -> Graphs | None:
        return Graphs.of(self.config)

    @cached_property
    def _lengths(self) -> set[int]:
        table = self.config.speculative_config.num_speculative_tokens_per_batch_size or ()
        return {self.max_k, *(k for _, _, k in table if k <= self.max_k)}

    @cached_property
    def copy_widths(self) -> list[int]:
        """The draft lengths beyond K that get graphs."""
        longer = sorted({w for w in (*COPY_WIDTHS, self.width) if self.max_k < w <= self.width})
        if self._graphs:
            return [width for width in longer if self._graphs.most_copying(width)]
        room = self.config.scheduler_config.max_num_seqs - len(self._lengths)  # in vLLM's table
        return longer[::-1][: max(room, 0)][::-1]

    def widths(self, batch_size: int) -> list[int]:
        """The draft lengths that have a full graph at this batch size, shortest first."""
        if graphs := self._graphs:
            wide = [w for w in self.copy_widths if batch_size <= graphs.most_copying(w)]
            return [*graphs.lengths(batch_size), *wide]
        tokens = min(PLAIN_TOKENS, self.config.scheduler_config.max_num_batched_tokens)
        wide = [width for width in self.copy_widths if batch_size * (width + 1) <= tokens]
        return [*sorted(self._lengths), *wide]

    @cached_property
    def wide_config(self) -> Any:
        """For all that verifies drafts. The drafter keeps the config that vLLM has checked, since
        a checkpoint may not be able to draft that far."""
        if self.width == self.max_k:
            return self.config
        wide = copy.copy(self.config)
        speculation = wide.speculative_config = copy.copy(self.config.speculative_config)
        speculation.num_speculative_tokens = self.width
        speculation.num_speculative_tokens_per_batch_size = k_table(
            [*self._lengths, *self.copy_widths], wide.scheduler_config.max_num_seqs
        )
        return wide

    @property
    def shape(self) -> "Shape":
        from drafting.sources.lookup import Shape  # it loads numba
        from drafting.sources.store import BLOCK, Sizes

        model, sizes = self.config.model_config, Sizes()
        if self.history == "none" or not self.max_tokens:
            sizes = Sizes(history_tokens=BLOCK, history_slots=2)
        requests = self.config.scheduler_config.max_num_seqs
        return Shape(requests, model.max_model_len, model.get_vocab_size(), self.width, sizes)

    @property
    def filler(self) -> int:
        """Pads a draft. V2 would embed a -1, so this is a real token, and verified like any."""
        return int(self.config.model_config.get_vocab_size()) - 1
