"""The keys of each section of an application's `args`."""

from collections.abc import Mapping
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

from cluster.accelerators import accelerators, find_accelerator
from drafting.errors import suggest
from drafting.methods import METHODS, canonical_method, instead_of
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


def _any_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class LookupConfig(Section):
    enabled: bool = True

    history: Annotated[Literal["salted", "shared", "none"], BeforeValidator(_any_case)] = "salted"
    """Whose past answers a request may draft from."""

    max_tokens: Annotated[Length, Field(ge=1)] = 31
    """The longest copy, apart from `num_speculative_tokens`."""


class DrafterConfig(Section):
    method: Name

    model: Name | None = None
    """The drafter's checkpoint. `lookup`, `ngram` and native `mtp` have none."""

    num_speculative_tokens: Annotated[Length, Field(ge=1)] | None = None
    """The largest K. Each method has a default, which `with_fitting_k` suits to the drafter."""

    placement: Annotated[Literal["colocated", "separate"], BeforeValidator(_any_case)] = "colocated"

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

    lookup: LookupConfig = LookupConfig()

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        if canonical_method(name) not in METHODS:
            raise ValueError(instead_of(name))
        return canonical_method(name)

    @field_validator("accelerator")
    @classmethod
    def _known_accelerator(cls, name: str | None) -> str | None:
        return name and _accelerator_name(name)

    @property
    def max_k(self) -> int:
        default = METHODS[self.method].default_max_k
        return self.num_speculative_tokens or (
            self.lookup.max_tokens if self.method == "lookup" else default
        )

    @property
    def copy_tokens(self) -> int:
        if self.method == "lookup":
            return min(self.lookup.max_tokens, self.max_k)
        return self.lookup.max_tokens * self.lookup.enabled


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

    max_body_s: Annotated[float, Field(gt=0, le=3600, strict=True)] = 30.0
    """The time in which a request's body must arrive."""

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
