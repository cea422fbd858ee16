"""A separate drafter's host time for a round: `python -m benchmarks.long_context [V2]`.

That is processor time from the target's client, over loopback, to vLLM's model runner, less the
model itself, which is tiny. The peer opens each branch as a new vLLM request. All four take turns.
"""

import sys
import tempfile
from statistics import fmean

from serve.bench.intervals import estimate
from tests.engine import drafter_rounds as rounds

SHORT, LONG = 256, 32_000
PAIRS, ROUNDS_A_TURN = 30, rounds.K + 1


def main(runner: str = "V1", pairs: int = PAIRS) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = rounds.write_attentive_model(folder)
        engine = rounds.start(model, runner, max_num_seqs=32, max_num_batched_tokens=2048)
    from drafting.engine.drafter.generator import VllmGenerator

    core = rounds.core_of(engine)
    meter = rounds.HostWork(core)
    arms = {
        (rewinds, context): rounds.Conversation(
            VllmGenerator(engine, True) if rewinds else rounds.Reopening(engine), context
        )
        for rewinds in (True, False)
        for context in (SHORT, LONG)
    }
    ms: dict[tuple[bool, int], list[float]] = {arm: [] for arm in arms}
    for turn in range(int(pairs) + 1):
        for arm in sorted(arms, reverse=bool(turn % 2)):
            seconds = [meter.seconds(arms[arm].round) for _ in range(ROUNDS_A_TURN)]
            ms[arm] += [1000 * fmean(seconds)] * bool(turn)  # the first opens the requests

    def ratio(over: tuple[bool, int], under: tuple[bool, int]) -> str:
        return estimate((0, a / b) for a, b in zip(ms[over], ms[under], strict=True)).text()

    for rewinds, name in (True, "Rewinding"), (False, "A new request for each branch"):
        short, long = (rewinds, SHORT), (rewinds, LONG)
        print(
            f"{name}: {fmean(ms[short]):.1f} ms at {SHORT} tokens and {fmean(ms[long]):.1f} ms "
            f"at {LONG:,}, which is {ratio(long, short)}"
        )
    for context in (SHORT, LONG):
        print(f"At {context:,}, rewinding is faster by {ratio((False, context), (True, context))}")
    core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
