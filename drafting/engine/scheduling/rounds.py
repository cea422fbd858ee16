"""What one step did for each of some requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafting.engine.options import TALLY_HEADER
from drafting.engine.scheduling.request_tally import RequestTally
from drafting.sources import DRAFTER, SOURCES
from drafting.step import Step

Made = Sequence[tuple[str, list[int]]]
"""Requests, each with the tokens that a step has given it."""


@dataclass
class Rounds:
    names: list[str] = field(default_factory=list)
    """Of the requests that decoded."""
    accepted: list[int] = field(default_factory=list)
    drafted: list[int] = field(default_factory=list)
    prefill_tokens: int = 0
    context_tokens: int = 0
    traced: list[tuple[Any, int]] = field(default_factory=list)
    """Requests, each with its index."""

    @classmethod
    def of(
        cls, scheduled: Any, made: Made, verified: Mapping[str, int], requests: Mapping[str, Any]
    ) -> "Rounds":
        tokens, drafts = scheduled.num_scheduled_tokens, scheduled.scheduled_spec_decode_tokens
        accepted: list[int] = []
        names, drafted, prefill_tokens, context_tokens, traced = [], [], 0, 0, []
        for name, sampled in made:
            count = len(drafts.get(name, ()))
            if not sampled or tokens[name] > count + 1:
                prefill_tokens += tokens[name]
            elif live := requests.get(name):  # not aborted, nor finished by an earlier step
                if live.trace_headers:
                    traced.append((live, len(accepted)))
                context_tokens += live.num_computed_tokens
                names.append(name)
                accepted.append(len(sampled) - 1)
                # Past a grammar's end vLLM calls drafts invalid, and async V1 still verifies them.
                drafted.append(max(verified.get(name, count), accepted[-1]))
        return cls(names, accepted, drafted, prefill_tokens, context_tokens, traced)

    def tally(self, step: Step) -> None:
        """Add them to the traced requests' own counts."""
        for live, index in self.traced:
            tally = vars(live).get("paceline") or vars(live).setdefault("paceline", RequestTally())
            source = SOURCES[step.mix.sources[index] if step.mix else DRAFTER]
            tally.add(step.k, source, self.drafted[index], self.accepted[index], step.waited)
            live.trace_headers = {**live.trace_headers, TALLY_HEADER: tally.to_text()}
