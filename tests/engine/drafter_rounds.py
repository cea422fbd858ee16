"""Plays a target's rounds against a real drafter's engine in this process, and prints a result."""

import json
import math
import os
import random
import socket
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from drafting.engine.cpu.environment import cpu_environment, usable_cores
from drafting.engine.drafter.options import drafter_options
from drafting.engine.patches.apply import override
from drafting.remote.client import RemoteDrafts
from drafting.remote.lookahead import Lookahead, Sequence
from drafting.remote.protocol import Commit, Endpoint
from drafting.remote.service import Service
from drafting.spec import DrafterSpec
from tests import tiny
from tests.engine.interpreter import interpret_triton
from tests.engine.scenario import RESULT
from tests.servers import HANG_SECONDS

K, LONGEST = 4, 32768


def write_attentive_model(folder):
    """Unlike the other tiny models, its next token depends on every key and value before it."""
    shop = tiny.Workshop(folder)
    weights = shop.stack(shop.layer(nudge=3, k=shop.matrix()) for _ in range(2))
    config = shop.config("qwen3", 2, max_position_embeddings=LONGEST)
    shop.save("attentive", "Qwen3ForCausalLM", config, weights)
    return str(Path(folder, "attentive"))


def start(model, runner, gpu_share=None, **engine_args):
    """With `gpu_share`, the machine's memory stands for a GPU's."""
    engine_args = {"dtype": "float32", "enforce_eager": True} | engine_args
    spec = DrafterSpec(model, not gpu_share, gpu_share or 1, engine_args)
    options = drafter_options(spec)
    os.environ.update(cpu_environment(options, os.environ, usable_cores()[:1]))
    if runner == "V2":
        interpret_triton()
    from drafting.engine.drafter.engine import start_engine

    engine = start_engine(spec, options)
    assert getattr(engine.vllm_config, "use_v2_model_runner", True) == (runner == "V2")
    return engine


def core_of(engine):
    return engine.engine_core.engine_core


class Reopening:
    """The peer: each job is a new request, which finds its context in vLLM's prefix cache."""

    def __init__(self, engine):
        self._engine, self.max_length = engine, engine.model_config.max_model_len
        self.vocab_size = engine.model_config.get_vocab_size()

    def start(self, job, sequence, ahead):
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt = sequence.committed + ahead
        params = SamplingParams(
            temperature=0,
            max_tokens=self.max_length - len(prompt),
            ignore_eos=True,
            detokenize=False,
            logprobs=3,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(str(job), {"type": "token", "prompt_token_ids": prompt}, params)

    def stop(self, job):
        self._engine.abort_request([str(job)])

    def forget(self, sequence):
        """The prefix cache forgets by itself."""

    def step(self):
        for result in self._engine.step():
            output = result.outputs[0]
            for token, seen in zip(output.token_ids, output.logprobs, strict=True):
                chances = {guess: math.exp(entry.logprob) for guess, entry in seen.items()}
                yield int(result.request_id), [(token, chances.pop(token)), *chances.items()]


@contextmanager
def generator_on(engine, rewinds=True):
    """An engine can serve one after another."""
    from drafting.engine.drafter.generator import VllmGenerator

    cache = core_of(engine).scheduler.kv_cache_manager
    undo = override(cache, "allocate_slots", lambda same: same)
    yield VllmGenerator(engine, True) if rewinds else Reopening(engine)
    undo()


class Conversation:
    """One request, from the target's client through the wire and the service to vLLM."""

    def __init__(self, generator, context):
        self._lookahead = Lookahead(generator, True, max_branches=4)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._service = Service(self._listener, "secret", self._lookahead)
        self._remote, self._rounds, self._draft = RemoteDrafts(tiny.VOCAB), 0, []
        self._remote.wait_at_least(HANG_SECONDS)
        self._remote.connect([Endpoint("a", *self._listener.getsockname(), "secret")])
        self._tokens = random.Random(context).choices(range(tiny.END), k=context)
        (drafter,) = self._remote._drafters.values()
        self._until(lambda: drafter.usable)
        self._remote.prime(K, {"request": self._tokens})
        self._until(lambda: self._remote._sequences["request"].priming_since is None)

    def _until(self, done, poll_seconds=0.01):
        while not done():
            self._service.serve_once(poll_seconds)
            self._remote._drain()
        while self._service.serve_once(0):
            pass

    def round(self):
        """The target accepts 0 to K drafts in turn. The drafter then works ahead until it rests."""
        self._tokens += [*self._draft[: self._rounds % (K + 1)], self._rounds % tiny.END]
        self._rounds += 1
        asks = self._lookahead.asks
        assert self._remote.ask(K, {"request": self._tokens})
        self._until(lambda: self._lookahead.asks > asks, HANG_SECONDS)  # a poll counts as work
        self._draft = self._remote.collect()["request"]
        assert len(self._draft) == K

    def close(self):
        for sequence in list(self._lookahead.sequences):
            self._lookahead.release(sequence)
        self._listener.close()


class HostWork:
    """Times the process, less the model and, under the interpreter, what a GPU would run."""

    def __init__(self, core):
        from triton.runtime.interpreter import GridExecutor

        self._device_seconds, self._peak, self._lines = 0.0, 0, 0
        model = core.model_executor.driver_worker.worker.model_runner.model
        for owner, name in (
            (model, "forward"),
            (model, "compute_logits"),
            (GridExecutor, "__call__"),
        ):
            override(owner, name, self._on_device)

    def _on_device(self, function):
        def left_out(*args, **kwargs):
            tracer, began = sys.gettrace(), time.process_time()
            sys.settrace(None)
            self._peak = max(self._peak, tracemalloc.get_traced_memory()[1])
            result = function(*args, **kwargs)
            tracemalloc.reset_peak()
            sys.settrace(tracer)
            self._device_seconds += time.process_time() - began
            return result

        return left_out

    def seconds(self, work):
        self._device_seconds, began = 0.0, time.process_time()
        work()
        return time.process_time() - began - self._device_seconds

    def lines_and_bytes(self, work):
        """A loop over the context shows in the lines of Python run, and a copy of it in the peak
        of memory allocated."""
        self._peak = self._lines = 0

        def count(*_):
            self._lines += 1
            return count

        tracemalloc.start()
        sys.settrace(count)
        work()
        sys.settrace(None)
        peak = max(self._peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return self._lines, peak


def turmoil(core, generator, rounds):
    """Sequences come and go, and guess well and badly, in a cache too small for them all.
    Returns every draft with its context, and how often each thing happened."""
    rng, drafts, seen = random.Random(3), [], Counter()
    lookahead, pool = Lookahead(generator, True, 12), core.scheduler.kv_cache_manager.block_pool
    spare = pool.get_num_free_blocks() - 9 * 32 // core.scheduler.block_size
    withheld = pool.get_new_blocks(0 if core.vllm_config.model_config.is_hybrid else spare)
    free, shared = pool.get_num_free_blocks(), rng.choices(range(tiny.END), k=40)

    def counting(name, amount=lambda *_, **__: 1):
        return lambda f: lambda *a, **k: seen.update({name: amount(*a, **k)}) or f(*a, **k)

    undo = [
        override(core.scheduler, "_preempt_request", counting("preempted")),
        override(generator, "_close", counting("evicted", generator._parked.__contains__)),
        override(generator, "_resume", counting("rewound")),
    ]

    def commit(sequence, tokens, prime=False):
        lookahead.commit(sequence, Commit(0, len(sequence.committed), tokens, prime), K, 0)

    def outcome(sequence, draft):
        foreseen = [b.tokens[: b.forced or K + 1] for b in sequence.branches]
        missed = [*draft[: rng.randint(0, K)], rng.randrange(tiny.END)]
        skipped = rng.choices(range(tiny.END), k=35)
        return rng.choices([rng.choice(foreseen), missed, skipped], [5, 4, 1])[0] or missed

    live = {}
    for turn in range(rounds):
        for sequence in [s for s in live if len(s.committed) > 130]:
            evicted = seen["evicted"]
            lookahead.release(sequence)
            seen["evicted"] = evicted
            del live[sequence]
        for sequence, draft in live.items():
            commit(sequence, outcome(sequence, draft))
        if len(live) < (1, 2, 4)[turn * 3 // rounds]:
            live[sequence := Sequence(0, [])] = []
            commit(sequence, shared + rng.choices(range(tiny.END), k=rng.randint(12, 24)), True)
        while not all(sequence.replies for sequence in live):
            lookahead.step()
        for sequence in live:
            reply = sequence.replies.pop()
            live[sequence] = reply.tokens
            drafts.append((list(sequence.committed), reply.tokens, reply.confidences))
        for _ in range(rng.choice([2, 7, 7, 7])):
            lookahead.step()
    seen |= {"hits": lookahead.hits, "misses": lookahead.asks - lookahead.hits}
    evicted = seen["evicted"]
    for sequence in live:
        lookahead.release(sequence)
    leaked = free - pool.get_num_free_blocks()
    pool.free_blocks(withheld)
    for put_back in undo:
        put_back()
    return drafts, dict(seen) | {"evicted": evicted, "leaked_blocks": leaked}


def host_work(engine, long):
    """Of a few rounds, for a short and a long context that fill their last blocks alike."""
    core = core_of(engine)
    meter, found = HostWork(core), {}
    for name, context in ("short", 128), ("long", long), ("reopened", long):
        with generator_on(engine, rewinds=name != "reopened") as generator:
            conversation = Conversation(generator, context)
            conversation._lookahead._width = 4  # so that all its requests are open from the start
            for _ in range(2):
                conversation.round()
            steps = []
            undo = override(core, "step_fn", lambda f, n=steps: lambda: n.append(1) or f())
            lines, peak = meter.lines_and_bytes(conversation.round)
            undo()
            found[name] = {"lines": lines / len(steps), "bytes": peak}
            conversation.close()
    return found


def main(runner, rounds, model=None, long=0, gpu_share=None, **engine_args):
    with tempfile.TemporaryDirectory() as folder:
        own = {"max_num_seqs": 6, "max_model_len": long + 256} | engine_args
        own |= {} if gpu_share else {"kv_cache_memory_bytes": 64 << 20}
        engine = start(model or write_attentive_model(folder), runner, gpu_share, **own)
        core = core_of(engine)
        with generator_on(engine) as generator:
            generator.warm_up()
            drafts, seen = turmoil(core, generator, rounds)
        result = {"drafts": drafts, "seen": seen, "work": long and host_work(engine, long)}
    cache = core.vllm_config.cache_config
    result["cache_tokens"] = cache.num_gpu_blocks * cache.block_size
    print("\n" + RESULT + json.dumps(result), flush=True)
    core.shutdown()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
