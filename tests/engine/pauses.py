"""Runs real vLLM through spells at K=0, and prints what the drafter did in and after them."""

import itertools
import json
import sys

import numpy as np

from drafting import Plan
from tests.engine.scenario import RESULT, start

K = 4


class Session:
    def __init__(self, args):
        self.engine = start(args, "V1")
        core = self.engine.engine_core.engine_core
        self.scheduler = core.scheduler
        self.worker = core.model_executor.driver_worker.worker
        self.runner = self.worker.model_runner
        self.names, self.rng = itertools.count(), np.random.default_rng(2)
        self.passes, self.drafts, self.steps = [], [], []
        model, self.forward = self.runner.drafter.model, self.runner.drafter.model.forward
        model.forward = lambda **inputs: self.passes.append(1) or self.forward(**inputs)

    def prompt(self, length):
        return self.rng.integers(0, 500, length).tolist()

    def add(self, prompt, tokens):
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens)
        self.engine.add_request(str(next(self.names)), {"prompt_token_ids": prompt}, params)

    def run(self, k, steps=1000):
        self.steps += self.scheduler.exchange(Plan.fixed(k))
        for _ in range(steps):
            if self.engine.has_unfinished_requests():
                self.engine.step()
                self.drafts += [list(r.spec_token_ids) for r in self.scheduler.running]

    def counts(self):
        steps = self.steps + self.scheduler.exchange(None)
        self.steps = []
        return [sum(sum(getattr(s, kind)) for s in steps) for kind in ("accepted", "drafted")]

    def forget(self):
        """Leave nothing in the KV cache that a later run could find."""
        assert self.engine.reset_prefix_cache()
        for layer in self.runner.compilation_config.static_forward_context.values():
            layer.kv_cache.zero_()
        self.passes, self.drafts, self.rng = [], [], np.random.default_rng(2)
        self.counts()

    def drafters_cache(self):
        """A fingerprint of each whole block of each running request."""
        layers = self.runner.compilation_config.static_forward_context
        caches = [layers[n].kv_cache for n in sorted(self.runner.drafter._draft_attn_layer_names)]
        prints = []
        for request in self.scheduler.running:
            groups = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
            blocks = groups[self.runner.drafter.kv_cache_gid]
            for block in blocks[: request.num_computed_tokens // self.runner.drafter.block_size]:
                values = np.concatenate([cache[block].numpy().ravel() for cache in caches])
                prints.append(float(values @ np.sin(np.arange(len(values)))))
        return prints

    def metric(self, name):
        return next(m.value for m in self.engine.get_metrics() if m.name == f"vllm:{name}")


def in_mid_stream(session):
    """Requests begin before a pause and in it. The backlog is longer than one pass."""
    session.forget()
    session.add(session.prompt(9), 80)
    session.run(K, 3)
    before = len(session.passes)
    for length in (20, 5):
        session.add(session.prompt(length), 60)
        session.run(0, 20)
    resting = len(session.passes) - before
    session.counts()
    session.run(K, 1)
    found = {"passes_at_0": resting, "cache": session.drafters_cache()}
    session.run(K)
    return found | {"drafts": session.drafts, "counts": session.counts()}


def from_the_prefix_cache(session):
    """Two requests find blocks that another wrote at K=0, and that the drafter never saw."""
    session.forget()
    shared, hits = session.prompt(70), session.metric("prefix_cache_hits")
    session.add(shared, 2)
    session.run(0)
    for _ in range(2):
        session.add(shared + session.prompt(3), 30)
    session.run(K)
    return {"hits": session.metric("prefix_cache_hits") - hits, "counts": session.counts()}


def under_preemption(session):
    session.forget()
    before = session.metric("num_preemptions")
    for length in (20, 30, 40, 50, 35):
        session.add(session.prompt(length), 64)
    while session.engine.has_unfinished_requests():
        session.run(0, 7)
        session.run(K, 2)
    return {"preemptions": session.metric("num_preemptions") - before, "counts": session.counts()}


def main(args):
    args["drafter"]["lookup"] = {"enabled": False}  # these are the drafter's own drafts
    session = Session(args)
    from drafting.engine.workers.deferred import DeferredDrafter
    from drafting.engine.workers.pause import Backlog

    def play():
        cases = (in_mid_stream, from_the_prefix_cache, under_preemption)
        return {case.__name__: case(session) for case in cases}

    result = {"paused": play(), "graphs": len(getattr(session.forward, "_graphs", ()))}
    Backlog.catch_up = lambda *_: None
    result["without_catching_up"] = play()
    del session.runner.drafter.propose  # which leaves vLLM's own
    session.worker._deferred = DeferredDrafter(session.runner)
    result["unbroken"] = play()
    print("\n" + RESULT + json.dumps(result), flush=True)
    session.engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
