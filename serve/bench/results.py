"""What a benchmark found, as it is stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator

from drafting.counts import Tally
from drafting.errors import PacelineError
from serve.config.text_file import read_text

Level = int | str
"""A number of streams, or an open loop's pace in words."""
Kind = Literal["vllm", "pins", "rivals"]


def level_name(level: Level) -> str:
    return level if isinstance(level, str) else f"{level} stream{'s' * (level > 1)}"


class Spread(BaseModel):
    p50: float
    p95: float
    p99: float
    each: list[float]
    """One for each request, so that phases can be pooled."""

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        if not values:
            return None
        p50, p95, p99 = np.percentile(values, [50, 95, 99]).round(3).tolist()
        return cls(p50=p50, p95=p95, p99=p99, each=[round(value, 3) for value in values])


class Refusals(BaseModel):
    status: int
    count: int
    first: str


class Phase(BaseModel):
    turn: int | None = None
    """Phases of different arms with the same number had the same prompts. Not in version 1."""
    repeat: int = 0
    workload: str
    concurrency: int
    """0 in an open loop, which has a `pace`."""
    pace: str | None = None
    requests: int
    """Those that were answered."""
    output_tokens: int = Field(gt=0)
    seconds: float = Field(gt=0)
    request_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    """From when a request was due to its last token, summed over requests."""
    output_tokens_per_second: float = Field(gt=0, allow_inf_nan=False)
    ttft_ms: float
    """The median time to a request's first token."""
    time_per_token_ms: float
    """The time from first to last token over the tokens after the first, summed over requests."""
    ttfts_ms: Spread | None = None
    times_per_token_ms: Spread | None = None
    refused: list[Refusals] = []
    late_ms: float = 0
    """The most that the benchmark itself was late with a request."""
    mean_accepted_length: float | None
    acceptance_by_position: list[float]
    by_k: dict[int, Tally]
    accepted_by_source: dict[str, int] = {}
    k_over_time: list[tuple[float, int]]
    """Seconds into the phase, and the K in use."""
    hit_rate: float | None = None
    """With separate drafters, the share of rounds whose outcome they had foreseen."""

    @property
    def level(self) -> Level:
        return self.pace or self.concurrency

    @property
    def speed(self) -> float:
        """What arms are compared by. An open loop's arrivals set its throughput, so there it is
        the tokens a second that a request gets, waiting included."""
        if self.pace and self.request_seconds:
            return self.output_tokens / self.request_seconds
        return self.output_tokens_per_second


class Arm(BaseModel):
    name: str
    k: int | None
    """A pin or plain vLLM's fixed K, with 0 for no speculation. None where K is its own."""
    has: list[str] = []
    """Its precision, drafter and so on, in words."""
    start_seconds: float | None
    memory_gib: float | None = None
    """The host memory of all its processes when it was ready."""
    alternated: bool = False
    """Whether this peer took turns with the subject, or ran after it."""
    phases: list[Phase] = Field(min_length=1)

    def at(self, level: Level) -> list[Phase]:
        return [phase for phase in self.phases if phase.level == level]

    def rate(self, level: Level) -> float:
        """Output tokens a second over all phases at one level."""
        phases = self.at(level)
        return sum(p.output_tokens for p in phases) / sum(p.seconds for p in phases)

    def by_turn(self) -> dict[int, Phase]:
        return {n if p.turn is None else p.turn: p for n, p in enumerate(self.phases)}

    def pairs(self, peer: "Arm") -> list[tuple[Phase, Phase]]:
        """This arm's phase and the peer's, for each turn that both took."""
        theirs = peer.by_turn()
        return [(phase, theirs[turn]) for turn, phase in self.by_turn().items() if turn in theirs]


class Results(BaseModel):
    format: Literal["paceline-bench"]
    version: Literal[1, 2, 3]
    verdict: str = ""
    """For those who read the file. Paceline draws its own from the arms."""
    kind: Kind = "vllm"
    """What the peers are: plain vLLM, pins of one deployment, or other configs or endpoints."""
    created: str
    model: str
    max_tokens: int
    versions: dict[str, str]
    hardware: dict[str, str]
    """Of the machine that ran the benchmark."""
    arms: list[Arm] = Field(min_length=1)
    """The subject first, then its peers."""
    finished: bool = True
    reused_prompts: int = 0
    """How many of the subject's requests had a prompt that it had been sent before."""
    salted: bool = False
    """Whether `cache_salt` kept those from the prefix cache."""
    notes: list[str] = []
    """How what was sent differs from the files."""
    made_up_text: bool = False

    @model_validator(mode="after")
    def _peers_have_pairs(self) -> Self:
        for peer in self.arms[1:]:
            if not self.arms[0].pairs(peer):
                raise ValueError(f"{peer.name} shares no turn with {self.arms[0].name}")
        return self

    @property
    def levels(self) -> list[Level]:
        phases = sorted(self.arms[0].phases, key=lambda phase: phase.concurrency)
        return list(dict.fromkeys(phase.level for phase in phases))


def write_results(results: Results, path: Path) -> None:
    text = results.model_dump_json(exclude_unset=results.version < 3) + "\n"
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")  # Ctrl-C must not leave half a file
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def read_results(path: Path) -> Results:
    try:
        return Results.model_validate_json(read_text(path, 256))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise PacelineError(
            f"{path} is not results that this release can read ({where}: {first['msg']}); "
            "use a file written by `paceline bench --json`"
        ) from None
