"""A separate drafter's host time for a round: `python -m benchmarks.long_context`.

That is processor time from the target's client, over loopback, to vLLM's model runner, less the
model itself, which is tiny. The peer opens each branch as a new vLLM request. All four take turns.
"""

import tempfile
from statistics import fmean

from serve.bench.intervals import estimate
from tests.engine import drafter_rounds as rounds

SHORT, LONG = 256, 32_000
PAIRS, ROUNDS_A_TURN = 12, rounds.K + 1


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = rounds.write_attentive_model(folder)
        engine = rounds.start(model, "V1", max_num_seqs=32, max_num_batched_tokens=2048)
    from drafting.engine.drafter.generator import VllmGenerator  # the environment must come first

    ways = {"Rewinding": VllmGenerator(engine, True), "Reopening": rounds.Reopening(engine)}
    meter = rounds.HostWork(rounds.core_of(engine))
    arms = {(way, n): rounds.Conversation(ways[way], n) for way in ways for n in (SHORT, LONG)}
    ms: dict[tuple[str, int], list[float]] = {arm: [] for arm in arms}
    for turn in range(PAIRS + 1):
        for arm in sorted(arms, reverse=bool(turn % 2)):
            seconds = [meter.seconds(arms[arm].round) for _ in range(ROUNDS_A_TURN)]
            ms[arm] += [1000 * fmean(seconds)] * bool(turn)  # the first opens the requests

    def ratio(over: tuple[str, int], under: tuple[str, int]) -> str:
        return estimate((0, a / b) for a, b in zip(ms[over], ms[under], strict=True)).text()

    for way in ways:
        short, long = (way, SHORT), (way, LONG)
        print(
            f"{way}: {fmean(ms[short]):.1f} ms at {SHORT} tokens and {fmean(ms[long]):.1f} ms "
            f"at {LONG:,}, which is {ratio(long, short)}"
        )
    for n in (SHORT, LONG):
        print(f"At {n:,}, rewinding is faster by {ratio(('Reopening', n), ('Rewinding', n))}")


if __name__ == "__main__":
    main()
