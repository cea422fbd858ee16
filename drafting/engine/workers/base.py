"""Makes vLLM's workers verify drafts that are not, or not only, their own drafter's."""

from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from drafting.engine.patches.apply import override
from drafting.engine.patches.draft_order import DRAFT_ORDER
from drafting.engine.patches.named_logprobs import NAMED_LOGPROBS, NAMED_LOGPROBS_WIDTH
from drafting.engine.sourcing import Sourcing
from drafting.engine.versions import release, uses_v2_runner
from drafting.engine.workers.widening import widening
from drafting.sources import NO_TOKEN


class OutsideDraftWorker(Worker):
    _copies_drafts = False
    _sourcing: Sourcing | None = None
    _lookup: Any = None
    _clock: Any = None
    _pause: Any = None

    @property
    def on_v1(self) -> bool:
        return not uses_v2_runner(self)

    def init_device(self) -> None:
        sourcing = self._sourcing = Sourcing.of(self.vllm_config)
        # V1 verifies drafts of any length.
        if not sourcing or not sourcing.on_v2 or sourcing.width == sourcing.max_k:
            super().init_device()
            return
        self.vllm_config: Any = sourcing.wide_config
        self.speculative_config: Any = self.vllm_config.speculative_config
        with widening(sourcing):
            super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._verify_by_sampling()
        if self.lora_config:
            self._mind_adapters()
        if not self.on_v1:
            # These need V2's modules, and so Triton.
            from drafting.engine.pause.v2 import Pause
            from drafting.engine.workers.padding import reject_padding
            from drafting.engine.workers.step_notes import note_steps

            DRAFT_ORDER.apply()
            reject_padding(self.model_runner)
            self._clock = note_steps(self.model_runner, self.vllm_config, self._sourcing)
            self._pause = Pause.of(self.model_runner)
        if not (sourcing := self._sourcing):
            return
        self._copies_drafts = sourcing.is_separate and sourcing.on_v2
        modelless = sourcing.is_separate or not sourcing.has_drafter
        if modelless and not release().takes_custom_methods:
            self._switch_off_ngram()
        if sourcing.on_device:
            from drafting.engine.workers.device_lookup import DeviceLookup  # it needs Triton

            self._lookup = DeviceLookup(self.model_runner, sourcing)

    def determine_available_memory(self) -> int:
        available: int = super().determine_available_memory()
        return available - (self._pause.reserve(available) if self._pause else 0)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_from_config(*args, **kwargs)
        if self._pause:
            self._pause.allocate()

    def _verify_by_sampling(self) -> None:
        """Each of these modules needs its own runner."""
        if self.on_v1:
            from drafting.engine.sampling.v1 import verify_by_sampling

            verify_by_sampling(self.model_runner)
        else:
            from drafting.engine.sampling.v2 import SEEDED_VERIFICATION

            for patch in (SEEDED_VERIFICATION, NAMED_LOGPROBS, NAMED_LOGPROBS_WIDTH):
                patch.apply()

    def _mind_adapters(self) -> None:
        from drafting.engine.patches import lora

        runner = self.model_runner
        if self.device_config.device_type == "cpu":
            for patch in (lora.LAYERS, lora.EMBEDDING, lora.HEAD):
                patch.apply()
        if not release().maps_adapters_to_logits:
            lora.map_adapters_to_logits(runner, self.on_v1)
        drafter = getattr(runner, "drafter" if self.on_v1 else "speculator", None)
        if model := getattr(drafter, "model", None):
            lora.draft_without_adapters(model)

    def _switch_off_ngram(self) -> None:
        """vLLM was then configured for n-gram drafting, which loads no model."""
        if self.on_v1:
            override(self.model_runner.drafter, "propose", lambda _: _empty_drafts)
            return
        blank = self.model_runner.speculator.drafts

        def propose(input_batch: Any, *_: Any, **__: Any) -> Any:
            return blank[: input_batch.num_reqs].zero_()

        override(self.model_runner.speculator, "propose", lambda _: propose)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._pause:
            self._pause.take_orders(scheduler_output)
        if self._lookup:
            self._lookup.take_orders(scheduler_output)
        if self._copies_drafts:
            self._copy_drafts(scheduler_output.scheduled_spec_decode_tokens)
        return super().execute_model(scheduler_output)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _copy_drafts(self, drafts: dict[str, list[int]]) -> None:
        """V1 takes drafts from the scheduler. V2 takes only their lengths."""
        states = self.model_runner.req_states
        width = states.draft_tokens.shape[1]
        rows = [
            [states.req_id_to_index[name], *_row(tokens, width)]
            for name, tokens in drafts.items()
            if name in states.req_id_to_index
        ]
        if rows:
            table = torch.tensor(rows).to(states.draft_tokens.device, non_blocking=True)
            states.draft_tokens[table[:, 0]] = table[:, 1:].to(states.draft_tokens.dtype)


def _row(draft: list[int], width: int) -> list[int]:
    """The target embeds a draft's padding too, which `workers/padding.py` then rejects."""
    tokens = [max(token, 0) for token in draft] if NO_TOKEN in draft else draft
    return tokens + [NO_TOKEN] * (width - len(draft))


def _empty_drafts(_k: int, sampled: list[Any], *_: Any, **__: Any) -> list[list[int]]:
    return [[] for _ in sampled]
