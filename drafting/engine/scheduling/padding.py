"""Keeps a V2 step's drafts equally long, since only such a step has a full graph.

A draft that a grammar or its request cuts short keeps its place in the step. The scheduler says how
much of it is real, and `workers/padding.py` has the rest rejected unseen.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from drafting.engine.graphs.plan import Graphs
from drafting.engine.versions import uses_v2_runner
from drafting.sources import NO_TOKEN


class Padding:
    def __init__(self, config: Any) -> None:
        self._graphs = Graphs.of(config)
        self._sees_drafts = not config.scheduler_config.async_scheduling

    @classmethod
    def of(cls, config: Any) -> "Padding | None":
        """None where drafts may differ in length at no cost, or the worker is the user's own."""
        speculation = config.speculative_config
        if not speculation or speculation.enable_adaptive_verification:
            return None
        ours = config.parallel_config.worker_cls.startswith("drafting.")
        return cls(config) if uses_v2_runner(config) and ours else None

    def refill(self, requests: Mapping[str, Any], given: Any) -> None:
        """Pad the drafts that grammars have cut to the length that they were `given` with."""
        for name, draft in zip(given.req_ids, given.draft_token_ids, strict=True):
            request = requests.get(name)
            if request and request.use_structured_output and not request.is_prefill_chunk:
                kept = request.spec_token_ids
                request.spec_token_ids = kept + [NO_TOKEN] * (len(draft) - len(kept))

    def narrow(self, running: Sequence[Any], caps: Mapping[str, int]) -> None:
        """Where every request has a cap, verify no more than the narrowest graph that fits."""
        if not running or any(request.request_id not in caps for request in running):
            return
        longest = max(caps[request.request_id] for request in running)
        widths = self._graphs.lengths(len(running)) if self._graphs else [longest]
        width = next((width for width in widths if width >= longest), None)
        for request in running:
            request.spec_token_ids = request.spec_token_ids[:width]

    def real_lengths(
        self, scheduled: Any, requests: Any, caps: Mapping[str, int]
    ) -> dict[str, int]:
        """Of the drafts that are padded."""
        drafts = scheduled.scheduled_spec_decode_tokens
        real = {name: cap for name, cap in caps.items() if cap < len(drafts.get(name, ()))}
        # Under async scheduling drafts are still placeholders, and vLLM pads for grammars itself.
        if self._sees_drafts and scheduled.has_structured_output_requests:
            for name, draft in drafts.items():
                if requests[name].use_structured_output and NO_TOKEN in draft:
                    real[name] = min(draft.index(NO_TOKEN), real.get(name, len(draft)))
        return real
