"""An application's `args` as a whole, and what the engines, Ray and the tuner take from them."""

import math
from dataclasses import replace

from cluster.accelerators import Accelerator, accelerator_named
from cluster.placement.capacity import Demand
from drafting.fleet.messages import Settings
from drafting.methods import METHODS
from drafting.spec import DrafterSpec, EngineSpec, Speculation
from serve.config.sections import (
    AutotuneConfig,
    DrafterConfig,
    LimitsConfig,
    ReplicaRange,
    RolloutConfig,
    Section,
    TargetConfig,
    TracingConfig,
)


def scaled(demand: Demand, replicas: int | ReplicaRange) -> Demand:
    if isinstance(replicas, int):
        return replace(demand, replicas=replicas, min_replicas=None)
    return replace(demand, replicas=replicas.max, min_replicas=replicas.min)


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

    @property
    def has_several_targets(self) -> bool:
        return self.demands()[0].replicas > 1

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
                copy_tokens=drafter.copy_tokens,
                history=drafter.lookup.history,
                offered=self.lengths if self.autotune.enabled else (drafter.max_k,),
            )
        return EngineSpec(
            target.model,
            self.accelerator.is_cpu,
            target.tensor_parallel_size,
            target.engine_args,
            speculation,
            target.pipeline_parallel_size,
            on_amd=self.accelerator.is_amd,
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
            on_amd=self.drafter_accelerator.is_amd,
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
        own = drafter.engine_args if drafter.placement == "separate" else drafter.speculative_args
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
                **({"drafter_revision": str(own["revision"])} if own.get("revision") else {}),
            },
        )
