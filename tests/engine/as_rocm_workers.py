"""The workers of an AMD GPU, on a CPU. vLLM imports a worker only once its platform is set up."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker

from drafting.engine.workers import gpu, rocm
from tests.engine.as_rocm import load_rocm


class Observed:
    selects_as_rocm = False
    local_argmaxes = 0

    def load_model(self, *args, **kwargs):
        platform = load_rocm("gfx950").RocmPlatform
        with ExitStack() as stack:
            stack.enter_context(
                patch.object(rocm, "current_platform", SimpleNamespace(is_rocm=lambda: True))
            )
            if self.selects_as_rocm:
                torch.cuda.get_device_capability = lambda *_: (9, 5)  # a kernel's launcher asks
                choose = platform.get_attn_backend_cls
                stack.enter_context(
                    patch.object(type(current_platform), "get_attn_backend_cls", choose)
                )
            super().load_model(*args, **kwargs)
        speculator = self.model_runner.speculator
        top_tokens = speculator.get_draft_top_tokens

        def counted(*args):
            self.local_argmaxes += 1
            return top_tokens(*args)

        speculator.get_draft_top_tokens = counted

    def findings(self):
        layers = self.vllm_config.compilation_config.static_forward_context
        drafters = self.model_runner.speculator.draft_attn_layer_names

        def backends(names):
            return sorted({layers[name].get_attn_backend().get_name() for name in names})

        return {
            "target": backends(layers.keys() - drafters),
            "drafter": backends(drafters),
            "local_argmaxes": self.local_argmaxes,
        }


class GpuWorker(Observed, gpu.GpuWorker, CPUWorker):
    pass


class RocmWorker(Observed, rocm.RocmWorker, CPUWorker):
    pass


class GpuWorkerOnRocm(GpuWorker):
    selects_as_rocm = True


class RocmWorkerOnRocm(RocmWorker):
    selects_as_rocm = True
