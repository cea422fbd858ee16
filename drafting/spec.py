"""The frozen description of one engine, which `serve` builds from a config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_TOKENS_A_STEP = 16384
"""The largest `max_num_batched_tokens` that vLLM chooses, as on an MI300X."""
# As vLLM reads them.
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


def whole_number(value: object, default: int) -> int:
    """An engine option that Paceline itself reads. vLLM's parser reports a malformed one."""
    written = re.fullmatch(r"(\d{1,100}(?:\.\d+)?)([kKmMgG]?)", str(value))
    return (int(float(written[1]) * _UNITS[written[2]]) if written else 0) or default


def is_commit(revision: object) -> bool:
    """As opposed to a branch or a tag, which may move."""
    return isinstance(revision, str) and bool(re.fullmatch(r"[0-9a-f]{40}", revision))


@dataclass(frozen=True)
class Speculation:
    method: str
    model: str | None
    max_k: int
    lengths: tuple[int, ...]
    """The K values on offer."""
    speculative_args: Mapping[str, Any] = field(default_factory=dict)
    int8: bool = False
    separate: bool = False
    copy_tokens: int = 0
    """The longest draft by lookup, or 0 for none."""
    history: str = "none"
    offered: tuple[int, ...] = ()
    """Those that the engine starts out choosing from, which get the most graphs. Empty for all."""


@dataclass(frozen=True)
class DrafterSpec:
    """The engine of a separate drafter."""

    model: str
    on_cpu: bool
    gpu_share: float = 1.0
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    int8: bool = False
    overlap: bool = True
    on_amd: bool = False


@dataclass(frozen=True)
class EngineSpec:
    model: str
    on_cpu: bool
    tensor_parallel_size: int = 1
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    speculation: Speculation | None = None
    pipeline_parallel_size: int = 1
    on_amd: bool = False

    def whole_number(self, option: str, default: int) -> int:
        return whole_number(self.engine_args.get(option), default)

    @property
    def devices(self) -> int:
        """The GPUs, or groups of cores, that the engine runs on."""
        copies = self.whole_number("data_parallel_size", 1)
        return self.tensor_parallel_size * self.stages * copies

    @property
    def stages(self) -> int:
        return self.whole_number("pipeline_parallel_size", self.pipeline_parallel_size)

    @property
    def spans_nodes(self) -> bool:
        """Whether each stage is placed by itself. The option in `engine_args` keeps to one node."""
        return self.pipeline_parallel_size > 1 and not self.on_cpu

    @property
    def is_synthetic(self) -> bool:
        """Whether vLLM is told to accept drafts at random, whatever the target says."""
        args = self.speculation.speculative_args if self.speculation else {}
        return args.get("rejection_sample_method") == "synthetic"

    @property
    def why_vllm_drafts_alone(self) -> str | None:
        """The key under which Paceline cannot exchange or cut the drafter's tokens, if any."""
        args = self.speculation.speculative_args if self.speculation else {}
        reasons = {
            "target.engine_args.worker_cls": self.engine_args.get("worker_cls"),
            "drafter.speculative_args.rejection_sample_method": self.is_synthetic,
            # Verification would weigh a copy by the drafter's probabilities.
            "drafter.speculative_args.draft_sample_method": (
                args.get("draft_sample_method", "greedy") != "greedy"
            ),
            "drafter.speculative_args.enable_adaptive_verification": (
                args.get("enable_adaptive_verification")
            ),
        }
        return next((key for key, holds in reasons.items() if holds), None)

    @property
    def least_tokens_a_step(self) -> int:
        """Under LoRA and speculation, vLLM wants room for a full batch with all its drafts."""
        if not self.speculation or not self.engine_args.get("enable_lora"):
            return 0
        return self.max_num_seqs * (self.speculation.max_k + 1)

    @property
    def max_num_seqs(self) -> int:
        return self.whole_number("max_num_seqs", 128 if self.on_cpu else 256)
