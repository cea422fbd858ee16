"""Verifying a greedy batch on a CPU, against vLLM's own: `python -m benchmarks.verification`.

In each step of a real engine, both verify the same logits, and take turns at going first. The
target is tiny and random, with SmolLM2's size of vocabulary.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

from drafting import Plan
from serve.bench.intervals import estimate
from tests import tiny
from tests.engine import scenario

VOCABULARY, STEPS = 49152, 200


def speedups(engine, batch_size: int, k: int) -> list[float]:
    core = engine.engine_core.engine_core
    runner, ratios = core.model_executor.driver_worker.worker.model_runner, []
    ours, theirs = runner._sample, partial(type(runner)._sample, runner)

    def both(logits, drafts):
        seconds, outputs = {}, {}
        for verify in (ours, theirs) if len(ratios) % 2 else (theirs, ours):
            given, began = logits.clone(), time.perf_counter()
            outputs[verify] = verify(given, drafts)
            seconds[verify] = time.perf_counter() - began
        assert outputs[ours].sampled_token_ids.equal(outputs[theirs].sampled_token_ids)
        if len(logits) == batch_size * (k + 1):
            ratios.append(seconds[theirs] / seconds[ours])
        return outputs[ours]

    core.scheduler.exchange(Plan.fixed(k))
    runner._sample = both
    while len(ratios) < STEPS:
        scenario.generate(engine, [([1, 2, 3], {"temperature": 0, "max_tokens": 200})] * batch_size)
    runner._sample = ours
    return ratios[-STEPS:]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tiny.VOCAB = tiny.SHAPE["vocab_size"] = VOCABULARY
        tiny.Workshop(folder).qwen3("target", layers=1)
        args = tiny.args_for(
            Path(folder), "itself", skip_tokenizer_init=True, disable_log_stats=True
        )
        args["drafter"]["lookup"] = {"enabled": False}
        engine = scenario.start(args, "V1")
        for batch_size in (1, 32):
            for k in (0, 4):
                speedup = estimate((0, ratio) for ratio in speedups(engine, batch_size, k))
                print(f"{batch_size} requests at K={k}: {speedup.text()}")
        engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
