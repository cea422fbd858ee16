"""Runs real vLLM through spells at K=0, and prints what the drafter did in and after them."""

import itertools
import json
import sys

import numpy as np

from drafting import Plan
from drafting.engine.patches.apply import override
from drafting.engine.support import limits
from tests.engine.drafter_probes import ask
from tests.engine.scenario import RESULT, start

K = 4


class Session:
    def __init__(self, args, runner):
        self.engine = start(args, runner)
        core = self.engine.engine_core.engine_core
        self.scheduler, self.executor = core.scheduler, core.model_executor
        self.names, self.rng = itertools.count(), np.random.default_rng(2)
        self.drafts, self.steps = [], []

    def ask_each(self, *question):
        return self.executor.collective_rpc(ask, args=question)

    def ask(self, *question):
        first, *others = self.ask_each(*question)
        assert all(other == first for other in others)
        return first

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
                scheduled = {r.request_id: list(r.spec_token_ids) for r in self.scheduler.running}
                self.drafts += self.ask("drafts", scheduled, k)

    def outcome(self):
        """Since the last call."""
        steps = self.steps + self.scheduler.exchange(None)
        drafts, self.steps, self.drafts = self.drafts, [], []
        counts = [sum(sum(getattr(s, kind)) for s in steps) for kind in ("accepted", "drafted")]
        return {"counts": counts, "drafts": drafts}

    def forget(self):
        """Leave nothing in the KV cache that a later run could find."""
        while self.scheduler.has_requests():
            self.engine.step()
        assert self.engine.reset_prefix_cache()
        self.ask("wipe")
        self.rng = np.random.default_rng(2)
        self.outcome()

    def drafters_cache(self):
        blocks = self.scheduler.kv_cache_manager.get_block_ids
        running = self.scheduler.running
        requests = [(r.request_id, blocks(r.request_id), r.num_computed_tokens) for r in running]
        return [value for rank in self.ask_each("fingerprints", requests) for value in rank]

    def metric(self, name):
        return next(m.value for m in self.engine.get_metrics() if m.name == f"vllm:{name}")


def in_mid_stream(session):
    """Requests begin before a pause and in it. The backlog is longer than one pass."""
    session.forget()
    session.add(session.prompt(9), 80)
    session.run(K, 3)
    before = session.ask("passes")
    block = max((size for *_, size in session.ask("own_layers")), default=32)
    for length in (block - 12, 5):
        session.add(session.prompt(length), 60)
        session.run(0, 20)
    resting = session.ask("passes") - before
    session.outcome()
    session.run(K, 1)
    found = {"passes_at_0": resting, "cache": session.drafters_cache()}
    before = session.ask("passes")
    session.run(1, 2)
    found["passes_at_1"] = session.ask("passes") - before
    session.run(K)
    return found | session.outcome()


def from_the_prefix_cache(session):
    """Two requests find blocks that another wrote at K=0, and that the drafter never saw."""
    session.forget()
    shared, hits = session.prompt(70), session.metric("prefix_cache_hits")
    session.add(shared, 2)
    session.run(0)
    for _ in range(2):
        session.add(shared + session.prompt(3), 30)
    session.run(K, 3)
    found = {"hits": session.metric("prefix_cache_hits") - hits, "cache": session.drafters_cache()}
    session.run(K)
    return found | session.outcome()


def from_a_copied_block(session):
    """As vLLM gives a request on a hybrid model a copy of a cached block. On a CPU such a model
    takes no K=0, so the copy is ordered here."""
    session.forget()
    shared = session.prompt(70)
    session.add(shared, 2)
    session.run(0)
    pool = session.scheduler.kv_cache_manager.block_pool
    (spare,), copies = pool.get_new_blocks(1), []

    def copying(execute):
        def copy_and_execute(step, *args, **kwargs):
            for new in step.scheduled_new_reqs:
                copies.append((new.block_ids[0][0], spare.block_id))
                new.block_ids[0][0], step.kv_cache_block_copies = spare.block_id, copies
            return execute(step, *args, **kwargs)

        return copy_and_execute

    undo = override(session.executor, "execute_model", copying)
    session.add(shared + session.prompt(3), 30)
    session.run(K, 3)
    (request,) = session.scheduler.running
    found = {
        "cache": session.ask_each("fingerprints", [(request.request_id, [copies[0][1:]], 0)])[0]
    }
    session.run(K)
    undo()
    pool.free_blocks([spare])
    return found | session.outcome()


def under_preemption(session):
    session.forget()
    before = session.metric("num_preemptions")
    for length in (20, 30, 40, 50, 35):
        session.add(session.prompt(length), 64)
    while session.engine.has_unfinished_requests():
        session.run(0, 7)
        session.run(K, 2)
    return {"preemptions": session.metric("num_preemptions") - before} | session.outcome()


def long_after(session):
    """New requests get blocks that others left at K=0, and share a prefix that has been read."""
    session.forget()
    shared = session.prompt(70)
    for prompt in (shared, session.prompt(90), session.prompt(90)):
        session.add(prompt, 2)
    session.run(0)
    waits = [session.ask("waits")]
    for prompt in (shared, shared, session.prompt(90), session.prompt(90)):
        session.add(prompt, 6)
        session.run(K)
        waits.append(session.ask("waits"))
    return {"waits": np.diff(waits).tolist(), "memory": session.ask("memory")}


def main(args, runner, cases, once=(), catches_up=True):
    # A CPU's kernel for a hybrid model gets tokens wrong as K changes, but the same in every run.
    override(limits, "needs_whole_drafts", lambda _: lambda _: False)
    session = Session(args, runner)

    def play(names):
        return {name: globals()[name](session) for name in names}

    result = {"paused": play([*cases, *once]), "graphs": session.ask("graphs")}
    if catches_up:
        session.ask("stop_catching_up")
        result["without_catching_up"] = play(cases)
    session.ask("stop_resting")
    result["unbroken"] = play(cases)
    print("\n" + RESULT + json.dumps(result), flush=True)
    session.engine.engine_core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
