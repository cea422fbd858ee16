"""The schema of an application's `args`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    TypeAdapter,
    field_validator,
    model_validator,
)

from cluster.accelerators import Accelerator, accelerator_named, accelerators, find_accelerator
from cluster.placement.capacity import Demand
from drafting.errors import suggest
from drafting.fleet.messages import Settings
from drafting.methods import METHODS, canonical_method
from drafting.spec import DrafterSpec, EngineSpec, Speculation
from drafting.step import MAX_K

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Count = Annotated[int, Field(ge=1, le=4096, strict=True)]
Length = Annotated[int, Field(ge=0, le=MAX_K, strict=True)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ReplicaRange(Section):
    min: Count = 1
    max: Count

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self


def _count_or_range(value: Any) -> Any:
    """A plain union would report a wrong value once for each of its forms."""
    if isinstance(value, Mapping | ReplicaRange):
        return ReplicaRange.model_validate(value)
    return TypeAdapter(Count).validate_python(value)


Replicas = Annotated[int | ReplicaRange, BeforeValidator(_count_or_range)]


def scaled(demand: Demand, replicas: int | ReplicaRange) -> Demand:
    if isinstance(replicas, int):
        return replace(demand, replicas=replicas, min_replicas=None)
    return replace(demand, replicas=replicas.max, min_replicas=replicas.min)


def _accelerator_name(name: str) -> str:
    if found := find_accelerator(name):
        return found.name
    raise ValueError(suggest(name, accelerators()))


class TargetConfig(Section):
    model: Name
    """A model's name on the Hugging Face hub, or a folder."""

    accelerator: Name
    """`cpu`, `MI355X`, `MI300X`, or any type that Ray knows."""

    tensor_parallel_size: Count = 1

    pipeline_parallel_size: Count = 1
    """Stages, each of `tensor_parallel_size` GPUs on one node."""

    replicas: Replicas = 1

    engine_args: dict[str, JsonValue] = {}
    """Options of `vllm serve`."""

    _known_accelerator = field_validator("accelerator")(_accelerator_name)


class DrafterConfig(Section):
    method: Name

    model: Name | None = None
    """The drafter's checkpoint. `ngram` and native `mtp` have none."""

    num_speculative_tokens: Annotated[Length, Field(ge=1)] | None = None
    """The largest K. Each method has a default."""

    placement: Literal["colocated", "separate"] = "colocated"

    replicas: Replicas = 1
    """When separate, as are the next four."""

    accelerator: Name | None = None
    """The target's, unless given."""

    num_gpus: Annotated[float, Field(ge=0.01, le=1, strict=True)] = 1.0
    """The share of one GPU that a replica takes."""

    engine_args: dict[str, JsonValue] = {}
    """Options of `vllm serve` for the drafter's own engine."""

    overlap: bool = True
    """Work ahead while the target verifies."""

    speculative_args: dict[str, JsonValue] = {}
    """Further keys of vLLM's `--speculative-config`."""

    int8: bool = True
    """On a CPU with AVX-512, run a bfloat16 `draft_model` with 8-bit weights."""

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        if canonical_method(name) not in METHODS:
            raise ValueError(suggest(name, METHODS))
        return canonical_method(name)

    @field_validator("accelerator")
    @classmethod
    def _known_accelerator(cls, name: str | None) -> str | None:
        return name and _accelerator_name(name)

    @field_validator("placement", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @property
    def max_k(self) -> int:
        return self.num_speculative_tokens or METHODS[self.method].default_max_k


class AutotuneConfig(Section):
    enabled: bool = True
    """When false, K stays at `num_speculative_tokens` unless it is pinned."""

    lengths: Annotated[list[Length], Field(min_length=1, max_length=20)] | None = None
    """The K values on offer. Each method has a default."""

    max_time_per_token_ms: Annotated[float, Field(gt=0, strict=True)] | None = None
    """Maximise throughput within this mean time between one request's tokens."""

    state_path: Name | None = None
    """A file in which to keep what was learned, for the next start."""


class RolloutConfig(Section):
    min_acceptance: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.0
    """The floor for the share of first drafts that a new release has accepted."""

    max_acceptance_drop: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.3
    """How much of the old release's acceptance a new one may lose."""

    max_slowdown: Annotated[float, Field(ge=1, strict=True)] = 1.5
    """How many times the old release's time between tokens a new one may take."""

    observe_s: Annotated[float, Field(ge=0, strict=True)] = 30.0
    """How long a new release is watched after its last replica has started."""

    deadline_s: Annotated[float, Field(gt=0, strict=True)] = 1800.0
    """How long one replica may take to start."""

    drain_s: Annotated[int, Field(ge=1, le=86_400, strict=True)] = 300
    """How long a replica that is told to stop lets its live requests run."""


class LimitsConfig(Section):
    max_queued_requests: Annotated[int, Field(ge=0, le=1_000_000, strict=True)] | None = None
    """For each replica, beyond those that its engine runs at once."""

    max_body_mib: Annotated[float, Field(gt=0, le=4096, strict=True)] = 32.0

    max_step_s: Annotated[float, Field(ge=1, strict=True)] = 600.0
    """An engine that is busy with one step for longer is taken to hang."""


class TracingConfig(Section):
    """Each key takes the place of one of OpenTelemetry's variables."""

    endpoint: Name | None = None
    protocol: Literal["grpc", "http/protobuf"] | None = None
    sample_ratio: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    service_name: Name | None = None

    @field_validator("endpoint")
    @classmethod
    def _an_address(cls, endpoint: str | None) -> str | None:
        if endpoint and not endpoint.lower().startswith(("http://", "https://")):
            raise ValueError("use an address such as http://127.0.0.1:4317")
        return endpoint

    @field_validator("protocol", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        name = value.lower() if isinstance(value, str) else value
        return "http/protobuf" if name == "http" else name


class Config(Section):
    target: TargetConfig
    drafter: DrafterConfig | None = None
    autotune: AutotuneConfig = AutotuneConfig()
    rollout: RolloutConfig = RolloutConfig()
    limits: LimitsConfig = LimitsConfig()
    tracing: TracingConfig | None = None

    @property
    def accelerator(self) -> Accelerator:
        return accelerator_named(self.target.accelerator)

    @property
    def lengths(self) -> tuple[int, ...]:
        if not self.drafter:
            return (0,)
        if self.autotune.lengths:
            return tuple(sorted(set(self.autotune.lengths)))
        return METHODS[self.drafter.method].default_lengths(self.drafter.max_k)

    @property
    def served_name(self) -> str:
        names = self.target.engine_args.get("served_model_name") or self.target.model
        return str(names[0] if isinstance(names, list) else names)

    @property
    def max_requests(self) -> int:
        """The most that one replica takes, running and queued."""
        running, queued = self.engine_spec().max_num_seqs, self.limits.max_queued_requests
        return running + (3 * running + 16 if queued is None else queued)

    def engine_spec(self) -> EngineSpec:
        target, drafter = self.target, self.drafter
        speculation = None
        if drafter:
            speculation = Speculation(
                drafter.method,
                drafter.model,
                drafter.max_k,
                self.lengths,
                drafter.speculative_args,
                drafter.int8,
                separate=drafter.placement == "separate",
            )
        return EngineSpec(
            target.model,
            self.accelerator.is_cpu,
            target.tensor_parallel_size,
            target.engine_args,
            speculation,
            target.pipeline_parallel_size,
        )

    @property
    def drafter_accelerator(self) -> Accelerator:
        return accelerator_named(
            (self.drafter and self.drafter.accelerator) or self.target.accelerator
        )

    def drafter_spec(self) -> DrafterSpec | None:
        drafter = self.drafter
        if not drafter or drafter.placement != "separate" or not drafter.model:
            return None
        on_cpu = self.drafter_accelerator.is_cpu
        return DrafterSpec(
            drafter.model,
            on_cpu,
            drafter.num_gpus,
            drafter.engine_args,
            drafter.int8,
            drafter.overlap,
        )

    def demands(self) -> list[Demand]:
        """The target's, and then that of separate drafters."""
        spec = self.engine_spec()
        stages = spec.stages if spec.spans_nodes else 1
        target = Demand("target", self.accelerator, spec.devices // stages, 1, stages)
        demands = [scaled(target, self.target.replicas)]
        if self.drafter and self.drafter_spec():
            drafter = Demand("drafter", self.drafter_accelerator, self.drafter.num_gpus, 1)
            demands.append(scaled(drafter, self.drafter.replicas))
        return demands

    def cpu_share(
        self, rank: int, running: int = 1, is_drafter: bool = False, machines: int = 1
    ) -> tuple[int, int]:
        """Which of how many equal shares of a machine's cores a replica on the CPU takes."""
        counts = [demand.replicas * demand.accelerator.is_cpu for demand in self.demands()]
        counts[is_drafter] = max(counts[is_drafter], running)  # Serve may have been told more
        counts = [math.ceil(count / machines) for count in counts]
        return rank % counts[is_drafter] + is_drafter * counts[0], sum(counts)

    def fleet_settings(self) -> Settings:
        if not (drafter := self.drafter):
            return Settings()
        args = self.target.engine_args
        return Settings(
            method=drafter.method,
            placement=drafter.placement,
            max_k=drafter.max_k,
            lengths=self.lengths,
            tuning=self.autotune.enabled,
            max_time_per_token_ms=self.autotune.max_time_per_token_ms,
            state_path=self.autotune.state_path,
            identity={
                "target": self.target.model,
                "tensor_parallel_size": str(self.target.tensor_parallel_size),
                "method": drafter.method,
                "drafter": drafter.model or "",
                "placement": drafter.placement,
                "max_k": str(drafter.max_k),
                **{
                    key: str(args[key])
                    for key in ("dtype", "quantization", "revision")
                    if key in args
                },
            },
        )
