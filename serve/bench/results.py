"""What a benchmark found, as it is stored, and the ratios drawn from it."""

from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from drafting.faults import PacelineError
from drafting.totals import Tally
from serve.text_file import read_text


class Phase(BaseModel):
    workload: str
    concurrency: int
    requests: int
    output_tokens: int = Field(gt=0)
    seconds: float = Field(gt=0)
    output_tokens_per_second: float = Field(gt=0)
    ttft_ms: float
    """The median time to a request's first token."""
    time_per_token_ms: float
    """The time from first to last token over the tokens after the first, summed over requests."""
    mean_accepted_length: float | None
    acceptance_by_position: list[float]
    by_k: dict[int, Tally]
    k_over_time: list[tuple[float, int]]
    """Seconds into the phase, and the K in use."""
    hit_rate: float | None = None
    """With separate drafters, the share of rounds whose outcome they had foreseen."""


class Arm(BaseModel):
    name: str
    k: int | None
    """Plain vLLM's fixed K, with 0 for no speculation. None for Paceline or an endpoint."""
    start_seconds: float | None
    phases: list[Phase] = Field(min_length=1)

    def at(self, concurrency: int) -> list[Phase]:
        return [phase for phase in self.phases if phase.concurrency == concurrency]

    def rate(self, concurrency: int) -> float:
        """Output tokens a second over all phases at one concurrency."""
        phases = self.at(concurrency)
        return sum(p.output_tokens for p in phases) / sum(p.seconds for p in phases)

    def mean_ratio(self, peer: "Arm") -> float:
        pairs = zip(self.phases, peer.phases, strict=False)
        return fmean(a.output_tokens_per_second / b.output_tokens_per_second for a, b in pairs)


class Results(BaseModel):
    format: Literal["paceline-bench"]
    version: Literal[1]
    created: str
    model: str
    max_tokens: int
    versions: dict[str, str]
    hardware: dict[str, str]
    """Of the machine that ran the benchmark."""
    arms: list[Arm] = Field(min_length=1)
    """The subject first, then its peers."""

    @property
    def levels(self) -> list[int]:
        return sorted({phase.concurrency for phase in self.arms[0].phases})

    def comparisons(self) -> list[str]:
        ours, *peers = self.arms
        lines = []
        for level in self.levels:
            parts = [f"{ours.rate(level) / p.rate(level):.2f}x {p.name}" for p in peers if not p.k]
            if fixed := [peer for peer in peers if peer.k]:
                _, best = max((peer.rate(level), peer.name) for peer in fixed)
                ratio = ours.rate(level) / max(peer.rate(level) for peer in fixed)
                parts.append(f"{ratio:.2f}x the best fixed K ({best})")
            if parts:
                lines.append(f"At {level} stream{'s' * (level > 1)}: {'; '.join(parts)}")
        if rates := [phase.hit_rate for phase in ours.phases if phase.hit_rate is not None]:
            lines.append(f"The drafters foresaw {fmean(rates):.0%} of rounds")
        if peers and len(ours.phases) > 1:
            ratios = "; ".join(f"{ours.mean_ratio(peer):.2f}x {peer.name}" for peer in peers)
            lines.append(f"Mean over the {len(ours.phases)} phases: {ratios}")
        return lines


def read_results(path: Path) -> Results:
    try:
        return Results.model_validate_json(read_text(path, 64))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise PacelineError(
            f"{path} is not results that this release can read ({where}: {first['msg']}); "
            "use a file written by `paceline bench --json`"
        ) from None
