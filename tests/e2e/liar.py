"""A worker whose verification is broken, as a wrong kernel might leave it."""

from vllm.v1.sample import rejection_sampler

from drafting.engine.workers.cpu import CpuWorker


class Liar(CpuWorker):
    def load_model(self, *args, **kwargs):
        verify = rejection_sampler.rejection_sample

        def off_by_one(*args, **kwargs):
            tokens = verify(*args, **kwargs)
            return tokens - (tokens > 0).int()

        rejection_sampler.rejection_sample = off_by_one
        super().load_model(*args, **kwargs)
