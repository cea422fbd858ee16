"""Looks at a colocated drafter from inside each worker, and takes its pause apart."""

import numpy as np
from torch.utils._pytree import tree_leaves

from drafting.engine.patches.apply import override


def ask(wrapper, method, *args):
    """For `collective_rpc`."""
    worker = wrapper.worker
    if not hasattr(worker, "probe"):
        worker.probe = (OnV1 if worker.on_v1 else OnV2)(worker)
    return getattr(worker.probe, method)(*args)


class Probe:
    def __init__(self, worker):
        self.worker, self.runner = worker, worker.model_runner
        self.layers = self.runner.compilation_config.static_forward_context
        self.ran, self.forward = [], self.drafter.model.forward
        self.count(self.drafter.model, "forward")

    def count(self, owner, name):
        override(owner, name, lambda run: lambda *a, **kw: self.ran.append(1) or run(*a, **kw))

    def passes(self):
        return len(self.ran)

    def graphs(self):
        return len(getattr(self.forward, "_graphs", ()))

    def wipe(self):
        for cache in tree_leaves([layer.kv_cache for layer in self.layers.values()]):
            cache.zero_()

    def fingerprints(self, requests):
        """Of each whole block that the drafter has of each request."""
        prints = []
        for name, groups, scheduled in requests:
            for layer, group, size in self.own_layers():
                for block in groups[group][: self.computed(name, scheduled) // size]:
                    cache = self.layers[layer].kv_cache  # a kernel's blocks may be smaller
                    cache = cache.unflatten(0, (self.runner.kv_cache_config.num_blocks, -1))
                    values = cache[block].float().cpu().numpy().ravel()
                    prints.append(float(values @ np.sin(np.arange(len(values)))))
        return prints


class OnV1(Probe):
    def __init__(self, worker):
        super().__init__(worker)
        override(self.drafter, "prepare_next_token_ids_padded", self.with_true_next_tokens)

    def with_true_next_tokens(self, prepare):
        """V1 tells its drafter that the prompt's last token follows each chunk. Catching up reads
        the true one, so an unbroken run would have a slightly worse cache to compare with."""

        def prepare_and_mend(sampled, requests, batch, in_prefill):
            tokens, counts = prepare(sampled, requests, batch, in_prefill)
            for row in np.flatnonzero(in_prefill[: batch.num_reqs]):
                tokens[row] = batch.token_ids_cpu_tensor[row, self.runner.seq_lens[row]]
            return tokens, counts

        return prepare_and_mend

    @property
    def drafter(self):
        return self.runner.drafter

    def drafts(self, scheduled, _k):
        return list(scheduled.values())

    def computed(self, _name, scheduled):
        return scheduled

    def own_layers(self):
        group, size = self.drafter.kv_cache_gid, self.drafter.block_size
        return [(name, group, size) for name in sorted(self.drafter._draft_attn_layer_names)]

    def stop_catching_up(self):
        from drafting.engine.pause.v1 import Backlog

        Backlog.catch_up = lambda *_: None

    def stop_resting(self):
        from drafting.engine.workers.deferred import DeferredDrafter

        del self.drafter.propose  # which leaves vLLM's own
        self.worker._deferred = DeferredDrafter(self.runner)


class OnV2(Probe):
    def __init__(self, worker):
        super().__init__(worker)
        self.states, self.examined = self.runner.req_states, []
        for graphs in vars(self.drafter).values():
            if hasattr(graphs, "run_fullgraph"):
                self.count(graphs, "run_fullgraph")
        if backlog := worker._pause._backlog:
            override(backlog, "_take_gaps", lambda f: lambda *a: self.examined.append(1) or f(*a))

    @property
    def drafter(self):
        return self.runner.speculator

    def waits(self):
        """How often the host has waited for the device."""
        return len(self.examined)

    def memory(self):
        """In bytes: the KV cache, and the hidden states beside it, without their spare block."""
        caches = [layer.kv_cache.untyped_storage() for layer in self.layers.values()]
        kept = self.worker._pause._backlog._kept[:-1].nbytes
        return sum({cache.data_ptr(): cache.nbytes() for cache in caches}.values()), kept

    def drafts(self, scheduled, k):
        rows = [self.states.req_id_to_index[name] for name in scheduled]
        return self.states.draft_tokens[rows, :k].tolist()

    def computed(self, name, _scheduled):
        return int(self.states.num_computed_tokens.gpu[self.states.req_id_to_index[name]])

    def own_layers(self):
        sizes = self.runner.block_tables.block_sizes
        return [
            (name, group, sizes[group])
            for group, parts in enumerate(self.drafter.attn_groups)
            for name in sorted(name for part in parts for name in part.layer_names)
        ]

    def stop_catching_up(self):
        from drafting.engine.pause.replay import Replay

        Replay.run = lambda *_: None

    def stop_resting(self):
        if self.worker._lookup:
            self.worker._lookup._propose = self.worker._pause._propose
        else:
            del self.drafter.propose
