"""Describes drafts from outside to vLLM. Every process loads this, so it loads no model runner."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class OutsideConfig(SpeculatorConfig):
    speculator_class = "drafting.engine.workers.outside_speculator.OutsideSpeculator"
